// Runs one job of another architecture's library under an emulator. See test_cpu_targets.py.
//
//   emulated_worker IMAGE BASE [OFFSET LIBRARY FUNCTION]...
//
// Maps IMAGE at the address BASE, writes each function's address at its offset, and calls the image's first word on the
// job that follows it.
#include <dlfcn.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

int main(int count, char** arguments) {
  const int file = open(arguments[1], O_RDWR);
  void** const image = reinterpret_cast<void**>(atoll(arguments[2]));
  const off_t size = lseek(file, 0, SEEK_END);
  if (mmap(image, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0) != image) return perror("mmap"), 1;
  for (int i = 3; i < count; i += 3) {
    void* const library = dlopen(arguments[i + 1], RTLD_NOW);
    if (!library) return fputs(dlerror(), stderr), 1;
    image[atoll(arguments[i]) / sizeof(void*)] = dlsym(library, arguments[i + 2]);
  }
  reinterpret_cast<void (*)(void*)>(image[0])(image + 1);
}
