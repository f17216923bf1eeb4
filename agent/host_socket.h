// The abstract Unix socket at which the scripts of one host find their common agent. Such a name
// belongs to a network namespace, and so to those that share a link.
#pragma once

#include <string>

#include "common/base/files.h"

namespace accrual {

// Invalid if the name is taken.
FileDescriptor ListenOnHost(const std::string& name);

// Whether a process of this user listens there.
bool IsOwnSocket(const std::string& name);

// Waits for a process of this user. Invalid once the listener is shut down.
FileDescriptor AcceptOwn(const FileDescriptor& listener);

}  // namespace accrual
