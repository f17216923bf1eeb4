#include "agent/host_socket.h"

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cerrno>
#include <cstddef>

namespace accrual {
namespace {

// `call` is bind or connect.
FileDescriptor Open(const std::string& name, int (*call)(int, const sockaddr*, socklen_t),
                    int flags) {
  FileDescriptor opened(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | flags, 0));
  sockaddr_un address{};
  address.sun_family = AF_UNIX;
  const size_t size = name.copy(&address.sun_path[1], sizeof(address.sun_path) - 1);
  const bool done = call(opened.get(), reinterpret_cast<const sockaddr*>(&address),
                         offsetof(sockaddr_un, sun_path) + 1 + size) == 0;
  return done ? std::move(opened) : FileDescriptor();
}

bool IsOwn(const FileDescriptor& connected) {
  ucred peer{};
  socklen_t size = sizeof(peer);
  return getsockopt(connected.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 &&
         peer.uid == geteuid();
}

}  // namespace

FileDescriptor ListenOnHost(const std::string& name) {
  FileDescriptor listener = Open(name, bind, 0);
  return listen(listener.get(), SOMAXCONN) == 0 ? std::move(listener) : FileDescriptor();
}

bool IsOwnSocket(const std::string& name) { return IsOwn(Open(name, connect, SOCK_NONBLOCK)); }

FileDescriptor AcceptOwn(const FileDescriptor& listener) {
  while (true) {
    FileDescriptor peer(static_cast<int>(
        TEMP_FAILURE_RETRY(accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC))));
    if (!peer.valid() || IsOwn(peer)) return peer;
  }
}

}  // namespace accrual
