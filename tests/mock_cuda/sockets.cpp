// Ends a process that hands device memory to a socket. On a GPU, that is a bad address or a segmentation fault.
#undef _FORTIFY_SOURCE  // it would define some of these functions inline
#include <dlfcn.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

#include "streams.h"

static void check(int fd, const void* data, size_t bytes) {
  struct stat status;
  bool on_device = bytes && DEVICE_START <= (uintptr_t)data && (uintptr_t)data < DEVICE_END;
  if (on_device && !fstat(fd, &status) && S_ISSOCK(status.st_mode)) die("the host passes device memory to a socket");
}

static void check(int fd, const iovec* parts, size_t count) {
  for (size_t at = 0; at < count; at++) check(fd, (const void*)parts[at].iov_base, parts[at].iov_len);
}

#define CHECKED(name, parameters, arguments, data, count)            \
  extern "C" ssize_t name parameters {                               \
    static auto real = (decltype(&name))dlsym(RTLD_NEXT, #name);     \
    check(fd, data, count);                                          \
    return real arguments;                                           \
  }

CHECKED(read, (int fd, void* p, size_t n), (fd, p, n), p, n)
CHECKED(write, (int fd, const void* p, size_t n), (fd, p, n), p, n)
CHECKED(readv, (int fd, const iovec* v, int n), (fd, v, n), v, n)
CHECKED(writev, (int fd, const iovec* v, int n), (fd, v, n), v, n)
CHECKED(recv, (int fd, void* p, size_t n, int flags), (fd, p, n, flags), p, n)
CHECKED(send, (int fd, const void* p, size_t n, int flags), (fd, p, n, flags), p, n)
CHECKED(recvmsg, (int fd, msghdr* m, int flags), (fd, m, flags), m->msg_iov, m->msg_iovlen)
CHECKED(sendmsg, (int fd, const msghdr* m, int flags), (fd, m, flags), m->msg_iov, m->msg_iovlen)
