#include "control.h"

#include <cstring>
#include <map>
#include <mutex>
#include <string>

namespace {

struct Injection {
    std::string function;
    int code, after, times;
};

std::mutex big_lock;
std::map<std::string, int64_t, std::less<>> numbers = {
    {"devices", 1}, {"chip", 910}, {"memory", int64_t(4) << 30}, {"most streams", 2000},
    {"least workspace", 1000}};
std::map<const void*, const char*> kinds;
Injection injection;
std::string broken_rule;
thread_local std::string error_text, text_read;

void inject_failure(const char* function) {
    if (injection.times && injection.function == function && injection.after-- <= 0) {
        injection.times--;
        throw Failure{injection.code, "an injected\nfailure", false};
    }
}

}  // namespace

int64_t& number(const char* name) {
    auto found = numbers.find(name);
    return found == numbers.end() ? numbers[name] : found->second;
}

int guarded(const char* function, const std::function<void()>& body) {
    std::lock_guard<std::mutex> held(big_lock);
    number(function)++;
    try {
        inject_failure(function);
        body();
        return 0;
    } catch (const Failure& failure) {
        error_text = failure.message;
        if (failure.broke_a_rule && broken_rule.empty()) broken_rule = std::string(function) + ": " + failure.message;
        return failure.code;
    }
}

void* adopt(const char* kind, void* object) {
    number(kind)++;
    kinds[object] = kind;
    return object;
}

void check_handle(const char* kind, const void* handle) {
    require(handle, NULL_ARGUMENT, "a required handle is null");
    auto found = kinds.find(handle);
    require(found != kinds.end() && !strcmp(found->second, kind), INVALID_PARAM, "the handle is not a live one");
}

void disown(const char* kind, const void* handle) {
    check_handle(kind, handle);
    number(kind)--;
    kinds.erase(handle);
}

API const char* aclGetRecentErrMsg() {
    text_read = std::move(error_text);
    error_text.clear();
    return text_read.empty() ? nullptr : text_read.c_str();
}

API int64_t* standin_number(const char* name) {
    std::lock_guard<std::mutex> held(big_lock);
    return &number(name);
}

API void standin_inject(const char* function, int code, int after, int times) {
    std::lock_guard<std::mutex> held(big_lock);
    injection = {function, code, after, times};
}

// The first since it was last asked, even if the caller swallowed the status.
API const char* standin_broken_rule() {
    std::lock_guard<std::mutex> held(big_lock);
    text_read = std::move(broken_rule);
    broken_rule.clear();
    return text_read.c_str();
}
