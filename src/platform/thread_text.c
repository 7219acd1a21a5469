#include "thread_text.h"

// MinGW's gcc makes _Thread_local from a library of POSIX threads, which a program would then need.
#if defined(_WIN32) && !defined(__clang__)
#include <windows.h>

static DWORD slot = FLS_OUT_OF_INDEXES;

static BOOL WINAPI find_slot(INIT_ONCE *once, void *arg, void **result) {
    slot = FlsAlloc((PFLS_CALLBACK_FUNCTION)(void (*)(void))LocalFree);
    return TRUE;
}

// A process has few slots, and may load this library many times.
__attribute__((destructor)) static void free_slot(void) {
    FlsFree(slot);
    slot = FLS_OUT_OF_INDEXES;
}

char *normkit_thread_text(void) {
    static INIT_ONCE once = INIT_ONCE_STATIC_INIT;
    static char shared[THREAD_TEXT_SIZE]; // for threads that get no memory
    InitOnceExecuteOnce(&once, find_slot, NULL, NULL);
    char *text = FlsGetValue(slot);
    if (!text && !FlsSetValue(slot, text = LocalAlloc(LPTR, THREAD_TEXT_SIZE))) {
        LocalFree(text);
        return shared;
    }
    return text ? text : shared;
}
#else
char *normkit_thread_text(void) {
    static _Thread_local char text[THREAD_TEXT_SIZE];
    return text;
}
#endif
