#!/bin/sh
# drivers.sh vulkan|opengl: on a Linux without that kind of driver, install Mesa's, or say how to.
set -eu
[ "$(uname)" = Linux ] || exit 0

has_library() { PATH="$PATH:/sbin" ldconfig -p | grep -q "$1"; }

if [ "$1" = vulkan ]; then
    packages="mesa-vulkan-drivers libvulkan1"
    [ -z "${VK_ICD_FILENAMES:-}${VK_DRIVER_FILES:-}" ] || exit 0
    for manifest in /usr/share/vulkan/icd.d/*.json /etc/vulkan/icd.d/*.json; do
        if [ -e "$manifest" ] && has_library libvulkan.so.1; then exit 0; fi
    done
else
    packages="libegl1 libegl-mesa0 libgl1-mesa-dri"
    if has_library libEGL_mesa.so && has_library libEGL.so.1; then exit 0; fi
fi

if [ "$(id -u)" = 0 ] && command -v apt-get >/dev/null; then
    apt-get update -qq
    # shellcheck disable=SC2086
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq $packages
else
    echo "No $1 driver was found, so whatever adapter there is will be used. To add one on Debian or Ubuntu:" >&2
    echo "  sudo apt-get install $packages" >&2
fi
