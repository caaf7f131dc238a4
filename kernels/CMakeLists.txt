# Compiles the device code to PTX with clang. The target MeshwrightKernels builds
# NAME.ptx in this build directory for each variant. EmbeddedPtx.inc lists them all.

set(ptx_files)

# Compiles `source` for `architecture`. Further arguments are compiler options.
function(meshwright_add_ptx name source architecture)
  set(ptx ${CMAKE_CURRENT_BINARY_DIR}/${name}.ptx)
  # A function that is not inlined would pass its fragments through local memory.
  set(options -xcuda --cuda-device-only -nocudainc -nocudalib --cuda-path=none
    --cuda-gpu-arch=${architecture} --cuda-feature=+ptx80 -S -O3 -g0 -DNDEBUG
    -Wno-unused-command-line-argument -fgpu-inline-threshold=100000 ${ARGN})
  add_custom_command(OUTPUT ${ptx} DEPENDS ${source} DEPFILE ${ptx}.d VERBATIM
    COMMAND ${MESHWRIGHT_CLANG} -std=c++23 -Wall -Wextra -Wno-unused-parameter ${options}
            -I${PROJECT_SOURCE_DIR} -MD -MF ${ptx}.d ${CMAKE_CURRENT_SOURCE_DIR}/${source} -o ${ptx})
  set(ptx_files ${ptx_files} ${ptx} PARENT_SCOPE)
  if(CMAKE_CXX_COMPILER_ID STREQUAL Clang)
    # Never built: it gives clang-tidy a compile command for the device code.
    add_library(${name} OBJECT EXCLUDE_FROM_ALL ${source})
    target_compile_options(${name} PRIVATE ${options})
  endif()
endfunction()

foreach(type bf16 f16)
  foreach(head_dim 64 128 256)
    math(EXPR box_count "${head_dim} / 64")
    foreach(modifies_scores false true)
      set(variant ${type}_${head_dim}_${modifies_scores})
      set(definitions "-DHALF_TYPE=\"${type}\"" -DMODIFIES_SCORES=${modifies_scores})
      meshwright_add_ptx(attention_sm80_${variant} attention/sm80/Kernels.cpp sm_80
        ${definitions} -DHEAD_DIM=${head_dim})
      meshwright_add_ptx(attention_sm90_ranges_${variant} attention/sm90/RangeKernels.cpp sm_90a
        ${definitions} -DHEAD_DIM=64 -DBOX_COUNT=${box_count})
    endforeach()
  endforeach()
  meshwright_add_ptx(attention_sm90_${type} attention/sm90/Kernels.cpp sm_90a
    "-DHALF_TYPE=\"${type}\"" -DHEAD_DIM=64 -DHAS_DROPOUT=false)
  meshwright_add_ptx(attention_sm90_${type}_dropout attention/sm90/Kernels.cpp sm_90a
    "-DHALF_TYPE=\"${type}\"" -DHEAD_DIM=64 -DHAS_DROPOUT=true)
endforeach()

foreach(types bf16_bf16 f16_f16 e4m3_e4m3 e4m3_e5m2 e5m2_e4m3)
  string(REPLACE _ ";" operand_types ${types})
  list(POP_FRONT operand_types a_type b_type)
  string(REGEX REPLACE "^e.*" bf16 result_type ${a_type})
  set(definitions "-DHALF_TYPE=\"${result_type}\"" "-DA_TYPE=\"${a_type}\"" "-DB_TYPE=\"${b_type}\"")
  meshwright_add_ptx(grouped_sm90_${types} grouped/Sm90Kernels.cpp sm_90a ${definitions})
  if(a_type STREQUAL result_type)
    meshwright_add_ptx(grouped_sm80_${types} grouped/Sm80Kernels.cpp sm_80 ${definitions})
  else()
    meshwright_add_ptx(grouped_sm80_${types} grouped/Sm80Kernels.cpp sm_89 ${definitions} --cuda-feature=+ptx84)
  endif()
endforeach()

set(arrays)
set(entries)
foreach(ptx ${ptx_files})
  cmake_path(GET ptx STEM name)
  string(APPEND arrays "constexpr char ${name}[] = {\n#embed \"${name}.ptx\" suffix(, 0)\n};\n")
  string(APPEND entries "  {\"${name}\", ${name}},\n")
endforeach()
file(CONFIGURE OUTPUT EmbeddedPtx.inc
  CONTENT "${arrays}constexpr std::pair<std::string_view, const char *> kPtxByName[] = {\n${entries}};\n")

add_custom_target(MeshwrightKernels DEPENDS ${ptx_files})
set_target_properties(MeshwrightKernels PROPERTIES PTX_FILES "${ptx_files}")
