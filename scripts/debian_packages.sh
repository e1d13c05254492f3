#!/bin/sh
# Installs those of the Debian packages named as arguments that are missing.
set -eu

if ! command -v apt-get > /dev/null || ! command -v dpkg-query > /dev/null; then
    echo "There is no apt here, so install this system's equivalents of these yourself: $*" >&2
    exit 0
fi

missing=
for package; do
    dpkg-query --show --showformat '${db:Status-Status}\n' "$package" 2> /dev/null |
        grep -qx installed || missing="$missing $package"
done
[ -n "$missing" ] || exit 0

apt="env DEBIAN_FRONTEND=noninteractive apt-get -qq"
if [ "$(id -u)" != 0 ]; then
    if ! command -v sudo > /dev/null; then
        echo "Packages are missing, and there is no sudo. As root, run: apt-get install$missing" >&2
        exit 1
    fi
    apt="sudo $apt"
fi
echo "Installing the Debian packages that are missing:$missing"
$apt update
$apt install --no-install-recommends $missing > /dev/null
