#pragma once

#include <absl/status/statusor.h>

#include <chrono>
#include <filesystem>
#include <memory>
#include <string>

#include "proto/wire.pb.h"

namespace accrual {

// Where a server is to be found: exactly one of the two.
struct ServerLocation {
  std::string address;
  std::filesystem::path address_file;
};

// A worker's stream to a server. One thread may receive while another sends.
class Connection {
 public:
  virtual ~Connection() = default;

  // Both return false once the stream has ended; Finish then says why.
  virtual bool Send(const v1::WorkerMessage& message) = 0;
  virtual bool Receive(v1::ServerMessage& message) = 0;
  // Ends the stream, from any thread.
  virtual void Cancel() = 0;
  // Call it once, after the last Send and Receive. OK means that the job has finished.
  virtual absl::Status Finish() = 0;
};

// Waits for a server that has not started yet.
absl::StatusOr<std::unique_ptr<Connection>> Connect(const ServerLocation& location,
                                                    std::chrono::duration<double> patience);

}  // namespace accrual
