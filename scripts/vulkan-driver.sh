#!/bin/sh
# On a Linux with no Vulkan driver, install Mesa's, which has a software one, or say how to.
set -eu
[ "$(uname)" = Linux ] || exit 0
[ -z "${VK_ICD_FILENAMES:-}${VK_DRIVER_FILES:-}" ] || exit 0
for manifest in /usr/share/vulkan/icd.d/*.json /etc/vulkan/icd.d/*.json; do
    if [ -e "$manifest" ] && PATH="$PATH:/sbin" ldconfig -p | grep -q libvulkan.so.1; then
        exit 0
    fi
done
if [ "$(id -u)" = 0 ] && command -v apt-get >/dev/null; then
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq mesa-vulkan-drivers libvulkan1
else
    echo "No Vulkan driver found, so OpenGL is used if it is there. To add one on Debian or Ubuntu:" >&2
    echo "  sudo apt-get install mesa-vulkan-drivers libvulkan1" >&2
fi
