#pragma once

#include <grpcpp/server_context.h>
#include <grpcpp/support/server_callback.h>

#include "common/mailbox.h"
#include "server/event.h"

namespace accrual {

using StreamReactor = grpc::ServerBidiReactor<v1::ClientMessage, v1::ServerMessage>;

// A Link over gRPC. It stages chunks itself, so `events` gets a contribution whole or not at all.
StreamReactor* OpenStream(grpc::CallbackServerContext& context, Mailbox<Event>& events);

}  // namespace accrual
