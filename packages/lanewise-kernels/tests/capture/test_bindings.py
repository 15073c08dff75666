"""The ctypes bindings against the real headers, as a C++ compiler reads them."""

import ctypes

import pytest

from lanewise_kernels.capture.bindings import HIP, ROCBLAS, C

DESCRIBE = r"""
#include <hip/hip_runtime_api.h>
#include <rocblas/rocblas.h>
#include <iostream>
#include <string>
#include <type_traits>
using namespace std;

template <class T> string kind() {
  using Target = remove_cv_t<remove_pointer_t<T>>;
  if constexpr (is_pointer_v<T> && (is_void_v<Target> || is_class_v<Target>)) return "*";
  else if constexpr (is_pointer_v<T>) return "*" + kind<Target>();
  else if constexpr (is_same_v<T, char>) return "char";
  else if constexpr (is_same_v<T, bool>) return "bool";
  else if constexpr (is_floating_point_v<T>) return "f" + to_string(sizeof(T));
  else return (is_unsigned_v<T> ? "u" : "i") + to_string(sizeof(T));
}
template <class R, class... A> void show(const char* name, R (*)(A...)) {
  cout << name << ' ' << kind<R>();
  ((cout << ' ' << kind<A>()), ...);
  cout << endl;
}
template <class R, class... A> void show(const char* name, R (*)(A..., ...)) {
  show(name, static_cast<R (*)(A...)>(nullptr));
}
"""
KINDS = {
    ctypes.c_void_p: "*",
    ctypes.c_char_p: "*char",
    ctypes.c_bool: "bool",
    ctypes.c_float: "f4",
    ctypes.c_int: "i4",
    ctypes.c_uint: "u4",
    ctypes.c_int64: "i8",
    ctypes.c_size_t: "u8",
}


def kind(ctype):
    return KINDS.get(ctype) or "*" + kind(ctype._type_)


@pytest.mark.rocm
def test_capture_bindings_match_the_real_headers(rocm_stack, tmp_path):
    prototypes = ROCBLAS | HIP
    lines = [f'show("{name}", (decltype(&{name})) nullptr);' for name in prototypes]
    lines += [f'cout << "{name} " << int({name}) << endl;' for name in C.__members__]
    source = tmp_path / "describe.cpp"
    source.write_text(DESCRIBE + "int main() {\n" + "\n".join(lines) + "\n}\n")
    flags = ["-w", "-D__HIP_DISABLE_CPP_FUNCTIONS__"]
    printed = rocm_stack.run([rocm_stack.compile(source, flags=flags)], check=True).stdout
    real = {name: words for name, *words in map(str.split, printed.splitlines())}

    assert {name: int(real[name][0]) for name in C.__members__} == dict(C.__members__)
    for name, (result, parameters) in prototypes.items():
        ours = [kind(ctype) for ctype in (result, *parameters)]
        assert len(ours) == len(real[name]), name
        for bound, declared in zip(ours, real[name], strict=True):
            # Arrays on the device are passed as bare addresses.
            assert bound == declared or (bound, declared) == ("*", "*f4"), name
