#!/usr/bin/env bash
# PostgreSQL with pgvector, and Temporal, on loopback: for the tests and for trying a fleet out.
#   install                    fetch both with micromamba; does nothing once they are there
#   start | stop               run both in the background, on POSTGRES_PORT and TEMPORAL_PORT
#   postgres|temporal DIR PORT run one in the foreground, with its data in DIR and any further options
set -euo pipefail

prefix="${CALLBOARD_CACHE:-$HOME/.cache/callboard}/servers"
state="${CALLBOARD_SERVERS:-${TMPDIR:-/tmp}/callboard-servers-$UID}"

install() {
    local home="$prefix"
    if [ "$UID" = 0 ]; then
        # PostgreSQL refuses to run as root, another user cannot enter root's home, and the build cannot be moved.
        home=/var/cache/callboard-servers
        mkdir -p "$(dirname "$prefix")"
        ln -sfn "$home" "$prefix"
    fi
    if [ ! -x "$home/bin/postgres" ] || [ ! -x "$home/bin/temporal" ]; then
        micromamba create --yes --quiet --prefix "$home" --channel conda-forge postgresql pgvector temporalio-cli
    fi
}

postgres() {
    local folder="$1" port="$2" home as=()
    shift 2
    home="$(cd "$prefix" && pwd -P)"
    mkdir -p "$folder/data"
    if [ "$UID" = 0 ]; then
        as=(setpriv --reuid=nobody --regid="$(id -g nobody)" --clear-groups)
        chmod 711 "$folder"
        chown nobody "$folder/data"
    fi
    cd "$folder"
    if [ ! -f data/PG_VERSION ]; then
        "${as[@]}" "$home/bin/initdb" --pgdata data --username callboard --auth trust --encoding UTF8 \
            --no-locale --no-sync
    fi
    exec "${as[@]}" "$home/bin/postgres" -D data -h 127.0.0.1 -p "$port" -k "" "$@"
}

temporal() {
    local folder="$1" port="$2"
    shift 2
    mkdir -p "$folder"
    exec "$prefix/bin/temporal" server start-dev --ip 127.0.0.1 --port "$port" --headless --log-level error \
        --db-filename "$folder/temporal.db" --sqlite-pragma journal_mode=WAL "$@"
}

is_running() {
    [ -f "$state/$1.pid" ] && ps -p "$(cat "$state/$1.pid")" -o args= | grep -q "/bin/$1 "
}

launch() {
    local server="$1" port="$2"
    shift 2
    if ! is_running "$server"; then
        nohup "$0" "$server" "$state/$server" "$port" >"$state/$server.log" 2>&1 &
        echo $! >"$state/$server.pid"
    fi
    for _ in $(seq 120); do
        sleep 0.5
        if is_running "$server" && "$@" >/dev/null 2>&1; then return; fi
    done
    echo "$server did not start; see $state/$server.log" >&2
    exit 1
}

start() {
    local pg="${POSTGRES_PORT:-54320}" fleet="${TEMPORAL_PORT:-7233}"
    install
    mkdir -p "$state"
    [ -O "$state" ] || { echo "$state is another user's; set CALLBOARD_SERVERS" >&2; exit 1; }
    launch postgres "$pg" "$prefix/bin/pg_isready" --host 127.0.0.1 --port "$pg"
    launch temporal "$fleet" "$prefix/bin/temporal" operator cluster health --address "127.0.0.1:$fleet"
    echo "callboard worker app.py --store postgresql://callboard@127.0.0.1:$pg/postgres --temporal 127.0.0.1:$fleet"
}

stop() {
    for server in temporal postgres; do
        if is_running "$server"; then kill -INT "$(cat "$state/$server.pid")"; fi
        while is_running "$server"; do sleep 0.2; done
    done
}

case "${1:-install}" in
    install | start | stop | postgres | temporal) "${@:-install}" ;;
    *) sed -n '2,5s/^# //p' "$0" >&2; exit 2 ;;
esac
