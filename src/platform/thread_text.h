// A text of which each thread has its own. It starts empty.
#ifndef NORMKIT_THREAD_TEXT_H
#define NORMKIT_THREAD_TEXT_H

enum { THREAD_TEXT_SIZE = 512 };
char *normkit_thread_text(void);

#endif
