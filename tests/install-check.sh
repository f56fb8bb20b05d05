#!/bin/sh
# Install unbraid as a user would, away from the checkout, and split the example log. The argument is the path of uv.
set -eu
checkout="$(pwd)"
uv="$checkout/$1"
scratch="$(mktemp -d)"
trap 'rm -rf "$scratch"' EXIT

"$uv" build --quiet --out-dir "$scratch/dist"
cp examples/shop.log "$scratch"
cd "$scratch"
for package in "$scratch"/dist/*.whl "git+file://$checkout"; do
    rm -rf env
    "$uv" venv --quiet --python "$(cat "$checkout/.python-version")" env
    "$uv" pip install --quiet --compile-bytecode --python env "$package"
    env/bin/unbraid split shop.log -o labelled.csv > summary.txt
    grep "4 sources" summary.txt
    test -s labelled.csv
    echo "ok: $package"
done
