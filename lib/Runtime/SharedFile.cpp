//===- SharedFile.cpp - The memory that ranks share -----------------------===//

#include "SharedFile.h"

#include "Error.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>

using namespace dtensor::runtime;

static std::string nameFor(const std::string &id) {
  auto isAllowed = [](unsigned char c) {
    return c == '-' || (c < 128 && std::isalnum(c));
  };
  if (id.empty() || id.size() > 200 || !std::ranges::all_of(id, isAllowed))
    fail("a world's id is 1 to 200 letters, digits and dashes, not '", id, "'");
  return "/dtensor-" + id;
}

SharedFile::SharedFile(const std::string &id)
    : name(nameFor(id)),
      file(shm_open(name.c_str(), O_RDWR | O_CREAT, S_IRUSR | S_IWUSR)) {
  struct stat status;
  if (file.get() < 0 || fstat(file.get(), &status) != 0)
    fail("cannot open the shared memory ", name, ": ", describeErrno());
  if (status.st_uid != geteuid() || status.st_mode & (S_IRWXG | S_IRWXO))
    fail("the shared memory ", name, " is not private to this user");
}

void SharedFile::unlink() const { shm_unlink(name.c_str()); }

Mapping SharedFile::map(size_t offset, size_t bytes) const {
  void *data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED,
                    file.get(), static_cast<off_t>(offset));
  if (data == MAP_FAILED)
    fail("cannot map ", bytes, " bytes of shared memory: ", describeErrno());
  return {static_cast<std::byte *>(data), Unmap{bytes}};
}

void SharedFile::commit(size_t offset, size_t bytes) const {
  int code = EINTR;
  while (code == EINTR)
    code = posix_fallocate(file.get(), static_cast<off_t>(offset),
                           static_cast<off_t>(bytes));
  if (code != 0)
    fail("cannot get ", bytes, " bytes of /dev/shm: ", describeErrno(code));
}

static struct flock lockOn(int index) {
  struct flock lock = {};
  lock.l_type = F_WRLCK;
  lock.l_whence = SEEK_SET;
  lock.l_start = index;
  lock.l_len = 1;
  return lock;
}

bool SharedFile::tryLock(int index) const {
  struct flock lock = lockOn(index);
  return fcntl(file.get(), F_SETLK, &lock) == 0;
}

bool SharedFile::isLockedByAnotherProcess(int index) const {
  struct flock lock = lockOn(index);
  return fcntl(file.get(), F_GETLK, &lock) != 0 || lock.l_type != F_UNLCK;
}
