/* What a distribution's LLVM takes from a glibc later than 2.28. */
#include <malloc.h>
#include <stdint.h>
#include <sys/random.h>

/* 2.32. Zero means that there may be threads, which is always safe. */
char __libc_single_threaded = 0;

/* 2.33. Only LLVM's timers ask. */
struct mallinfo2 {
  size_t fields[10];
};

struct mallinfo2 mallinfo2(void) {
  struct mallinfo narrow = mallinfo();
  return (struct mallinfo2){{narrow.arena, narrow.ordblks, narrow.smblks, narrow.hblks, narrow.hblkhd, narrow.usmblks,
                             narrow.fsmblks, narrow.uordblks, narrow.fordblks, narrow.keepcost}};
}

/* 2.36. */
uint32_t arc4random(void) {
  uint32_t bits = 0;
  return getentropy(&bits, sizeof bits) == 0 ? bits : 0;
}
