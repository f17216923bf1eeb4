// What a server needs before it can serve, and may have to wait for.
#pragma once

#include <absl/status/statusor.h>

#include <filesystem>

#include "cli/server_flags.h"
#include "common/credentials.h"
#include "common/files.h"
#include "common/mailbox.h"
#include "server/event.h"
#include "server/listener.h"

namespace accrual {

// While these wait, they answer the questions in `events`, and end at an interrupt.

// Refuses to face a network with nothing that keeps strangers out.
absl::StatusOr<ListenOptions> PrepareToListen(const ServerFlags& flags, const Address& address,
                                              Credentials credentials, Mailbox<Event>& events);
absl::StatusOr<FileDescriptor> AwaitLock(const ServerFlags& flags, const std::filesystem::path& out,
                                         Mailbox<Event>& events);

}  // namespace accrual
