// The real NVRTC, with its cubins kept on disk and the source put after each.
#include <nvrtc.h>

#include "shim.h"

namespace shim {
static void* nvrtc() {
  static void* const library =
      (real_library("toolkit/lib/libnvrtc-builtins.so.13.0"), real_library("toolkit/lib/libnvrtc.so.13"));
  return library;
}
#define REAL_NVRTC(name) ((decltype(&name))dlsym(nvrtc(), #name))

// Fills `to` from a pair of functions, of which the first gives the size.
template <class Size, class Bytes>
static void read_output(nvrtcProgram program, Size size, Bytes bytes, string& to) {
  size_t length = 0;
  size(program, &length);
  to.resize(length);
  if (length) bytes(program, to.data());
}
}  // namespace shim
using namespace shim;

struct _nvrtcProgram {
  string source, name, log, cubin;
};

EXPORT nvrtcResult nvrtcVersion(int* major, int* minor) {
  const nvrtcResult result = REAL_NVRTC(nvrtcVersion)(major, minor);
  *minor = setting("nvrtc_minor", *minor);
  return result;
}
EXPORT const char* nvrtcGetErrorString(nvrtcResult result) { return REAL_NVRTC(nvrtcGetErrorString)(result); }

EXPORT nvrtcResult nvrtcCreateProgram(nvrtcProgram* program, const char* source, const char* name, int headers,
                                      const char* const*, const char* const*) {
  if (headers) misuse("a program has headers");
  *program = new _nvrtcProgram{source, name ? name : "default_program", string(1, 0), ""};
  return NVRTC_SUCCESS;
}

EXPORT nvrtcResult nvrtcDestroyProgram(nvrtcProgram* program) {
  delete *program;
  *program = nullptr;
  return NVRTC_SUCCESS;
}

EXPORT nvrtcResult nvrtcCompileProgram(nvrtcProgram program, int count, const char* const* options) {
  note(__func__);
  string key = "13.0";
  for (int at = 0; at < count; at++) key += string(" ") + options[at];
  const size_t target = key.find("=sm_");
  if (target == string::npos) misuse("only a real architecture gives a cubin:" + key);
  nvrtcResult result = NVRTC_ERROR_INTERNAL_ERROR;
  const string path = cached(key + program->source, "cubin", [&](const string& to) {
    nvrtcProgram real;
    REAL_NVRTC(nvrtcCreateProgram)(&real, program->source.c_str(), program->name.c_str(), 0, nullptr, nullptr);
    // Its own cache goes through private functions of the driver.
    std::vector<const char*> all(options, options + count);
    all.push_back("--no-cache");
    result = REAL_NVRTC(nvrtcCompileProgram)(real, all.size(), all.data());
    read_output(real, REAL_NVRTC(nvrtcGetProgramLogSize), REAL_NVRTC(nvrtcGetProgramLog), program->log);
    read_output(real, REAL_NVRTC(nvrtcGetCUBINSize), REAL_NVRTC(nvrtcGetCUBIN), program->cubin);
    REAL_NVRTC(nvrtcDestroyProgram)(&real);
    return result == NVRTC_SUCCESS && write_file(to, program->cubin);
  });
  if (path.empty()) return result ? result : NVRTC_ERROR_INTERNAL_ERROR;
  program->cubin = read_file(path);
  program->cubin.resize(elf_bytes(program->cubin.data()));
  const Trailer trailer{.arch = (uint32_t)atoi(&key[target + 4]), .source_bytes = (uint32_t)program->source.size()};
  program->cubin.append((const char*)&trailer, sizeof trailer).append(program->source);
  return NVRTC_SUCCESS;
}

#define OUTPUT(Name, field)                                                     \
  EXPORT nvrtcResult nvrtcGet##Name##Size(nvrtcProgram program, size_t* size) { \
    *size = program->field.size();                                              \
    return NVRTC_SUCCESS;                                                       \
  }                                                                             \
  EXPORT nvrtcResult nvrtcGet##Name(nvrtcProgram program, char* to) {           \
    program->field.copy(to, string::npos);                                      \
    return NVRTC_SUCCESS;                                                       \
  }
OUTPUT(ProgramLog, log)
OUTPUT(CUBIN, cubin)
