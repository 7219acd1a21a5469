#include "thread_text.h"

// MinGW's gcc makes _Thread_local from a library of POSIX threads, which a program would then need.
#if defined(_WIN32) && !defined(__clang__)
#include <windows.h>

// A thread may end after this library is unloaded, so what frees its text must be the system's.
static BOOL WINAPI find_slot(INIT_ONCE *once, void *slot, void **unused) {
    *(DWORD *)slot = FlsAlloc((PFLS_CALLBACK_FUNCTION)(void (*)(void))LocalFree);
    return TRUE;
}

char *normkit_thread_text(void) {
    static INIT_ONCE once = INIT_ONCE_STATIC_INIT;
    static DWORD slot;
    static char shared[THREAD_TEXT_SIZE]; // for threads that get no memory
    InitOnceExecuteOnce(&once, find_slot, &slot, NULL);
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
