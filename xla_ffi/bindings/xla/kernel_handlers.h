// Custom calls that compute on one CPU device and need no engine: the passes of PowerSGD and top-k.
#pragma once

#include <map>
#include <string>

namespace jaxcoll {

// By the names that jaxcoll/_src/primitives/kernels.py lowers to.
std::map<std::string, void*> KernelHandlers();

}  // namespace jaxcoll
