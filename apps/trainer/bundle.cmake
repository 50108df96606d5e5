# Run at install time. Copies `programs` into the folder `bundle` of the prefix, with `mpirun` and every library that
# they load, except those in the system's own folders. installation.cpp tells the libraries where they have moved to.
cmake_policy(VERSION 3.25)
get_filename_component(root "${CMAKE_INSTALL_PREFIX}" ABSOLUTE)
set(to "${root}/${bundle}")
set(system_folders "^(/usr)?/(lib|lib64|bin)/")
# MPI carries only host memory here, and its plugins for GPUs would double the size.
set(unused_plugins "/[^/]*(cuda|nccl|gpusm|_gda|perftest)[^/]*\\.so[^/]*$")

# Sets `result` to the libraries that `files` load, as the dynamic loader finds them.
function(libraries_of files result)
  execute_process(COMMAND ldd ${files} OUTPUT_VARIABLE listing ERROR_QUIET)
  string(REGEX MATCHALL "=> /[^\n]+ \\(0x" paths "${listing}")
  list(TRANSFORM paths REPLACE "^=> (.*) \\(0x$" "\\1")
  list(FILTER paths EXCLUDE REGEX "${system_folders}|/(libcuda|libnvidia-[a-z]+)\\.so")
  list(REMOVE_DUPLICATES paths)
  set(${result} "${paths}" PARENT_SCOPE)
endfunction()

# Copies each library once, and links to it under every name that it has in `folders`.
function(install_libraries libraries folders)
  set(real_files)
  foreach(library IN LISTS libraries)
    file(REAL_PATH "${library}" real)
    list(APPEND real_files "${real}")
  endforeach()
  list(REMOVE_DUPLICATES real_files)
  file(INSTALL ${real_files} DESTINATION "${to}/lib" TYPE PROGRAM MESSAGE_NEVER)
  list(TRANSFORM folders APPEND "/*.so*" OUTPUT_VARIABLE patterns)
  file(GLOB candidates ${patterns})
  foreach(candidate IN LISTS candidates)
    file(REAL_PATH "${candidate}" real)
    cmake_path(GET candidate FILENAME name)
    cmake_path(GET real FILENAME real_name)
    if(real IN_LIST real_files AND NOT name STREQUAL real_name)
      file(CREATE_LINK "${real_name}" "$ENV{DESTDIR}${to}/lib/${name}" SYMBOLIC)
    endif()
  endforeach()
endfunction()

# Copies what matches the patterns, which start at the folder `from`, to the same place in the bundle.
function(install_matches from)
  list(TRANSFORM ARGN PREPEND "${from}/" OUTPUT_VARIABLE patterns)
  file(GLOB matches RELATIVE "${from}" ${patterns})
  foreach(match IN LISTS matches)
    cmake_path(GET match PARENT_PATH folder)
    file(INSTALL "${from}/${match}" DESTINATION "${to}/${folder}" USE_SOURCE_PERMISSIONS MESSAGE_NEVER
         REGEX "${unused_plugins}" EXCLUDE)
  endforeach()
endfunction()

file(INSTALL ${programs} DESTINATION "${to}/bin" TYPE PROGRAM)
file(MAKE_DIRECTORY "$ENV{DESTDIR}${root}/bin")
file(CREATE_LINK "../${bundle}/bin/trainer" "$ENV{DESTDIR}${root}/bin/trainer" SYMBOLIC)

set(loaders ${programs})
if(IS_ABSOLUTE "${mpirun}" AND NOT mpirun MATCHES "${system_folders}")
  cmake_path(GET mpirun PARENT_PATH mpi)
  cmake_path(GET mpi PARENT_PATH mpi)
  set(plugins lib/openmpi lib/pmix lib/ucx lib/ucc lib/libibverbs)
  install_matches("${mpi}" bin/mpirun bin/prte bin/prted bin/prterun etc/*-mca-params.conf etc/prte* share/openmpi
                  share/pmix share/prte ssl/cacert.pem ${plugins})
  list(TRANSFORM plugins REPLACE "^(.+)$" "${mpi}/\\1/*.so")
  file(GLOB mpi_parts "${mpi}/bin/mpirun" "${mpi}/bin/prte" "${mpi}/bin/prted" ${plugins})
  list(FILTER mpi_parts EXCLUDE REGEX "${unused_plugins}")
  list(APPEND loaders ${mpi_parts})
endif()

libraries_of("${loaders}" libraries)
# A plugin that another one links to is in its place already.
list(FILTER libraries EXCLUDE REGEX "/(ucx|ucc)/[^/]+$")
if(libraries)
  set(folders ${libraries})
  list(TRANSFORM folders REPLACE "/[^/]+$" "")
  list(REMOVE_DUPLICATES folders)
  if(libraries MATCHES "libtorch_cpu")
    # cuDNN, NVRTC and MKL open these by name while they run.
    foreach(folder IN LISTS folders)
      file(GLOB late "${folder}/libcudnn_*.so.*" "${folder}/libnvrtc.so.*" "${folder}/libnvrtc-builtins.so.*"
           "${folder}/libcaffe2_nvrtc.so" "${folder}/libmkl_def.so.*" "${folder}/libmkl_mc3.so.*"
           "${folder}/libmkl_avx*.so.*" "${folder}/libmkl_vml_*.so.*")
      list(APPEND libraries ${late})
    endforeach()
  endif()
  install_libraries("${libraries}" "${folders}")
  foreach(program IN LISTS programs)
    cmake_path(GET program FILENAME name)
    file(RPATH_SET FILE "$ENV{DESTDIR}${to}/bin/${name}" NEW_RPATH "$ORIGIN/../lib")
  endforeach()
endif()
