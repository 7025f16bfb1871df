/* Preloaded into a program, this gives redis.test the addresses 127.0.0.2 and 127.0.0.1. */

#define _GNU_SOURCE
#include <dlfcn.h>
#include <netdb.h>
#include <string.h>

int getaddrinfo(const char *host, const char *service, const struct addrinfo *hints,
                struct addrinfo **found) {
    __typeof__(getaddrinfo) *look_up = dlsym(RTLD_NEXT, "getaddrinfo");
    if (host == NULL || strcmp(host, "redis.test") != 0) {
        return look_up(host, service, hints, found);
    }
    int error = look_up("127.0.0.2", service, hints, found);
    if (error != 0) {
        return error;
    }
    /* The GNU C library frees a list entry by entry, so two lists can be joined. */
    while (*found != NULL) {
        found = &(*found)->ai_next;
    }
    return look_up("127.0.0.1", service, hints, found);
}
