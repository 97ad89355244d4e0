#!/usr/bin/env bash
# Copies the page's libraries with their licences. Usage: vendor.sh NODE_MODULES FOLDER, as `make vendor` does.
set -euo pipefail
from=$1 to=$2
rm -rf "$to"
mkdir -p "$to"

# library NAME PACKAGE SCRIPT TYPES
library() {
  sed '/^\/\/# sourceMappingURL=/d' "$from/$2/$3" >"$to/$1.js"
  cp "$from/$2/LICENSE" "$to/$1.LICENSE.txt"
  echo "$4" >"$to/$1.d.ts"
}

library marked marked lib/marked.esm.js 'export * from "marked";'
library dompurify dompurify dist/purify.es.mjs 'export { default } from "dompurify";'
library highlight @highlightjs/cdn-assets es/highlight.min.js 'export { default } from "highlight.js";'
library temml temml dist/temml.min.js 'export { default } from "temml";'
printf '\nexport default temml;\n' >>"$to/temml.js" # its own module is not minified, and is three times the size
cp "$from/temml/dist/Temml-Local.css" "$to/temml.css"
cp "$from/temml/dist/Temml.woff2" "$to"
