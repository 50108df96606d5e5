#!/usr/bin/env bash
# Runs a compiler under ccache, from the build folder. The environment's headers are named through that folder's link
# `env`, so the CPU and CUDA builds give the same command for a file, and share its object if the headers are the same.
words=()
for word; do
  [[ ! -L env || ! $word -ef env/include ]] || word=env/include
  words+=("$word")
done
CCACHE_COMPILERCHECK='%compiler% --version' exec ccache "${words[@]}"
