// A profiler for NVIDIA's own NVTX library to find through `NVTX_INJECTION64_PATH`. It logs ranges as calls.
#define NVTX_NO_IMPL
#include <nvtx3/nvToolsExt.h>

#include "shim.h"

EXPORT int InitializeInjectionNvtx2(NvtxGetExportTableFunc_t tables) {
  NvtxFunctionTable table;
  unsigned size;
  const auto* callbacks = (const NvtxExportTableCallbacks*)tables(NVTX_ETID_CALLBACKS);
  if (!callbacks->GetModuleFunctionTable(NVTX_CB_MODULE_CORE, &table, &size)) return 0;
  const auto hook = [&](int place, auto* function) { *table[place] = (NvtxFunctionPointer)(void*)function; };
  hook(NVTX_CBID_CORE_RangePushA, +[](const char* name) { return shim::note("nvtxRangePushA", name), 0; });
  hook(NVTX_CBID_CORE_RangePop, +[] { return shim::note("nvtxRangePop"), 0; });
  return 1;
}
