#!/bin/sh
# The `tileq` command of a wheel. Only Python knows where the program lies, but an empty or relative
# entry of PYTHONPATH would let the current folder supply its modules.
set -f
IFS=:
absolute=
for folder in ${PYTHONPATH-}; do
  case $folder in /*) absolute=${absolute:+$absolute:}$folder ;; esac
done
self=$(command -p readlink -f "$0")
PYTHONPATH=$absolute exec "${self%/*}/tileq-start" "$@"
