#!/usr/bin/env bash
# Asks a running daemon one question, with nothing but bash and socat.
#
#   examples/ask.sh "Why is the sky blue?" [SOCKET]
#
# The answer goes to stdout, byte for byte, and its STAT line to stderr.
# MAX_TOKENS (256) and TEMPERATURE (0) may be set in the environment.
set -euo pipefail
export LC_ALL=C # lengths and reads count bytes; a token may end inside a character

prompt=${1:?usage: ask.sh PROMPT [SOCKET]}
socket=${2:-${COLIBRID_SOCKET:-}}
if [[ -z $socket ]]; then
    for folder in "${XDG_RUNTIME_DIR:-/run/user/$UID}" "${TMPDIR:-/tmp}/runtime-$UID" /run; do
        socket=$folder/colibrid/colibrid.sock
        [[ -S $socket ]] && break
    done
fi

# A shell variable cannot hold a NUL, so each one ends a read and is written separately.
copy_bytes() {
    local left=$1 piece
    while ((left > 0)); do
        IFS= read -r -d '' -n "$left" piece
        printf '%s' "$piece"
        left=$((left - ${#piece}))
        if ((left > 0)); then
            printf '\0'
            left=$((left - 1))
        fi
    done
}

show_answer() {
    local kind id rest
    while read -r kind id rest; do
        case $kind in
        DATA) copy_bytes "${rest%% *}" ;;
        DONE)
            [[ -t 1 ]] && echo
            echo "$rest" >&2
            return 0
            ;;
        ERROR | LOAD_FAIL)
            echo "$kind $id $rest" >&2
            return 1
            ;;
        esac
    done
    echo "no answer from $socket" >&2
    return 1
}

# When its input ends socat half-closes, and the daemon then finishes the request and closes.
# Without -t socat would hang up after half a second, long before a large model's first token.
printf 'SUBMIT 1 0 %d %s %s 1 chat=1\n%s\n' "${#prompt}" "${MAX_TOKENS:-256}" "${TEMPERATURE:-0}" "$prompt" |
    socat -t 86400 - "UNIX-CONNECT:\"$socket\"" |
    show_answer
