// UCX and NVIDIA's libraries are opened at run time, so that one build serves CUDA 12, CUDA 13 and
// machines with none of them. CONTRIBUTING.md says why we do not use their headers.
#pragma once

#include <initializer_list>
#include <string>

#include "core/status.h"

namespace jaxcoll {

class Library {
 public:
  // `fix` is the sentence that ends every error about this library.
  Library(std::string engine, std::string fix) : engine_(std::move(engine)), fix_(std::move(fix)) {}

  // Opens the first of `names` that the process has loaded already, as JAX has its own copies, or
  // else the first that the system has. It is never closed.
  Status Open(std::initializer_list<const char*> names);

  template <typename Function>
  Status Find(const char* symbol, Function** function) const {
    return Find(symbol, reinterpret_cast<void**>(function));
  }

  Status TooOld(const std::string& found, const std::string& needed) const;

 private:
  Status Find(const char* symbol, void** address) const;

  std::string engine_;
  std::string fix_;
  std::string name_;
  void* handle_ = nullptr;
};

// For a list of X(symbol, signature), the members of a table of functions and the code to fill it.
#define JAXCOLL_DECLARE_FUNCTION(symbol, ...) std::add_pointer_t<__VA_ARGS__> symbol;
#define JAXCOLL_FIND_FUNCTION(symbol, ...) JAXCOLL_TRY(library.Find(#symbol, &api->symbol));

// Runs `load` once in the process, and gives its outcome every time.
template <typename Api>
Status LoadOnce(Status (*load)(Api*), const Api** api) {
  static Api loaded;
  static const Status& status = *new Status(load(&loaded));
  *api = &loaded;
  return status;
}

}  // namespace jaxcoll
