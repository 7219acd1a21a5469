// Only the library's own tests call its internal functions.
#ifdef NORMKIT_TESTING
#define INTERNAL
#else
#define INTERNAL static
#endif

#if defined(NORMKIT_MINIMAL) && !defined(__clang__) // clang has no such pragma
#pragma GCC optimize("Os")
#endif
