// NCCL takes its sizes from the host, but a ragged call's lengths are computed on the GPU.
#pragma once

#include "gpu/nccl/engine.h"

namespace jaxcoll::nccl {

// Waits for the call's stream, copies its lengths to `on_host`, points the call to them and checks
// them. A bad length fails only this call.
Status FetchLengths(NcclEngine& engine, int device, const Group& group, Call& call,
                    std::vector<i32>* on_host);

}  // namespace jaxcoll::nccl
