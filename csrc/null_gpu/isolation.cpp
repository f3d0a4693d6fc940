// Keeps a process on the null GPU away from real GPUs and from other hosts, whatever it loads.
#undef _FORTIFY_SOURCE  // which would define `open` inline

#include <arpa/inet.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <netdb.h>

#include <cerrno>
#include <cstdarg>
#include <cstring>
#include <string_view>

#include "null_gpu.h"

namespace {

#define ORIGINAL(name) reinterpret_cast<decltype(&name)>(dlsym(RTLD_NEXT, #name))

bool is_local(const sockaddr* address) {
  if (address->sa_family == AF_INET) {
    const uint32_t ip = ntohl(((const sockaddr_in*)address)->sin_addr.s_addr);
    return ip == INADDR_ANY || ip >> 24 == IN_LOOPBACKNET;
  }
  if (address->sa_family != AF_INET6) return true;
  const in6_addr* ip = &((const sockaddr_in6*)address)->sin6_addr;
  if (IN6_IS_ADDR_V4MAPPED(ip)) return ip->s6_addr[12] == IN_LOOPBACKNET;
  return IN6_IS_ADDR_LOOPBACK(ip) || IN6_IS_ADDR_UNSPECIFIED(ip);
}

int open_unless_gpu(decltype(&open) original, const char* path, int flags, va_list rest) {
  const std::string_view name = path ? path : "";
  if (name.starts_with("/dev/nvidia") || name == "/dev/dxg") {
    errno = EACCES;
    return -1;
  }
  const bool creates = (flags & O_CREAT) || (flags & O_TMPFILE) == O_TMPFILE;
  return original(path, flags, creates ? va_arg(rest, int) : 0);
}

}  // namespace

extern "C" {

#define GUARDED_OPEN(name)                                         \
  int name(const char* path, int flags, ...) {                     \
    static const auto original = ORIGINAL(name);                   \
    va_list rest;                                                  \
    va_start(rest, flags);                                         \
    const int file = open_unless_gpu(original, path, flags, rest); \
    va_end(rest);                                                  \
    return file;                                                   \
  }
GUARDED_OPEN(open)
GUARDED_OPEN(open64)

int connect(int socket, const sockaddr* address, socklen_t size) {
  static const auto original = ORIGINAL(connect);
  if (!address || is_local(address)) return original(socket, address, size);
  errno = ENETUNREACH;
  return -1;
}

// Looking a name up would ask a DNS server.
int getaddrinfo(const char* host, const char* service, const addrinfo* hints, addrinfo** found) {
  static const auto original = ORIGINAL(getaddrinfo);
  addrinfo limited = hints ? *hints : addrinfo{};
  if (host && strcmp(host, "localhost")) limited.ai_flags |= AI_NUMERICHOST;
  return original(host, service, &limited, found);
}

int getnameinfo(const sockaddr* address, socklen_t size, char* host, socklen_t host_size,
                char* service, socklen_t service_size, int flags) {
  static const auto original = ORIGINAL(getnameinfo);
  return original(address, size, host, host_size, service, service_size, flags | NI_NUMERICHOST);
}

}  // extern "C"
