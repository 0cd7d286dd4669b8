// A shared library that is found at run time, and never unloaded.
#pragma once

#include <dlfcn.h>

#include <stdexcept>
#include <string>

namespace distops::net {

class Library {
 public:
  explicit Library(const std::string& path) : handle_(dlopen(path.c_str(), RTLD_NOW)) {
    if (!handle_) throw std::runtime_error(dlerror());
  }

  // It may also be in a library that this one needs.
  template <class Function>
  void find(const char* name, Function& function) const {
    function = reinterpret_cast<Function>(dlsym(handle_, name));
    if (!function) throw std::runtime_error(dlerror());
  }

 private:
  void* const handle_;
};

}  // namespace distops::net
