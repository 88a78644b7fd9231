/* Preloaded, it hands the calls by which SQLite changes files to a function of the test's. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <unistd.h>

/* Does the work, and returns the result or a negative errno. Its own calls go straight through. */
long (*perform)(const char *name, long a, long b, long c, long d);
static __thread int busy;

static long divert(const char *name, long a, long b, long c, long d) {
  busy = 1;
  long result = perform(name, a, b, c, d);
  busy = 0;
  if (result >= 0) return result;
  errno = -result;
  return -1;
}

#define DIVERTED (perform && !busy)
#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

ssize_t pwrite64(int fd, const void *data, size_t size, off64_t offset) {
  if (DIVERTED) return divert("pwrite", fd, (long)data, size, offset);
  return REAL(pwrite64)(fd, data, size, offset);
}

int ftruncate64(int fd, off64_t size) {
  return DIVERTED ? divert("ftruncate", fd, size, 0, 0) : REAL(ftruncate64)(fd, size);
}

int fsync(int fd) { return DIVERTED ? divert("fsync", fd, 0, 0, 0) : REAL(fsync)(fd); }

int fdatasync(int fd) { return fsync(fd); }

int unlink(const char *path) {
  return DIVERTED ? divert("unlink", (long)path, 0, 0, 0) : REAL(unlink)(path);
}

int open64(const char *path, int flags, ...) {
  va_list rest;
  va_start(rest, flags);
  int mode = va_arg(rest, int);
  va_end(rest);
  if (DIVERTED && flags & O_CREAT) return divert("open", (long)path, flags, mode, 0);
  return REAL(open64)(path, flags, mode);
}
