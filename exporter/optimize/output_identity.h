/* output_identity.h: separates the identity of BOLT's output from that of its input.
 * BOLT only inverts one bit of the build ID, so all outputs of one input would have the same one. It also
 * keeps the link to the input's debug file, whose addresses are then wrong. */
#pragma once
#include "exporter/elf/elf_file.h"

/* Patches file, a little-endian ELF64 file that is also open for writing as fd. Disables its .gnu_debuglink,
 * and replaces its build ID, if it has one, with a hash of the file that has the same length. Sets *id to the
 * new build ID. Returns false with errno set on failure. */
[[nodiscard]] bool bm_output_assign_identity(const struct bm_elf *file, int fd, struct bm_build_id *id);
