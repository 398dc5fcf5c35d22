#!/bin/sh
# Starts SGLang on every address of a container, which takes a key or the choice to go without.
set -eu

key=
previous=
for word in "$@"; do
  case $word in
    --api-key=*) key=${word#*=} ;;
    -h | --help) exec sglang serve --help ;;
  esac
  if [ "$previous" = --api-key ]; then
    key=$word
  fi
  previous=$word
done

case $key in
  "")
    if [ "${SGLANG_COHERE_ALLOW_NO_KEY:-}" != 1 ]; then
      echo "Without a key, anyone who reaches this container could use the model. Add" \
        "--api-key KEY, or choose to go without: docker run -e SGLANG_COHERE_ALLOW_NO_KEY=1" >&2
      exit 2
    fi
    ;;
  '$('*')')
    # Kubernetes leaves a reference to a variable that is not set as it stands.
    echo "The API key is the text $key, which anyone can guess. Set it in the pod's secret." >&2
    exit 2
    ;;
esac
exec sglang serve --host 0.0.0.0 "$@"
