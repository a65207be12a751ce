/* register_capture.h: runs the register capture of bpf/capture.h on demand. Until the first request it has no
 * overhead: no thread runs, and no program is attached. */
#pragma once
#include "common/error.h"

#include <stdint.h>

struct bm_capture;
struct bm_sampler_bpf;

/* Stores a stopped capture in *out. bpf must be loaded and must outlive it. logger receives one warning if a
 * requested capture is unavailable. Returns 0 or -ENOMEM. */
[[nodiscard]] int bm_capture_new(struct bm_sampler_bpf *bpf, const struct bm_logger *logger,
				 struct bm_capture **out, struct bm_error *err);
/* Stops and frees capture. Accepts NULL. */
void bm_capture_free(struct bm_capture *capture);

/* Starts capturing on cpu. On failure, walks continue without vector registers. */
void bm_capture_enable_cpu(struct bm_capture *capture, uint32_t cpu);
/* Stops capturing on all CPUs until the next request. Call when CPUs have gone offline or come online. */
void bm_capture_stop(struct bm_capture *capture);
/* Stops capturing after a period of inactivity, and frees exited preemptors. Call about
 * once a second; was_used is whether registers were captured since the last call. */
void bm_capture_sweep(struct bm_capture *capture, bool was_used);
/* Starts capturing on the current CPU. Returns 0, or -errno with the cause in err. */
[[nodiscard]] int bm_capture_probe(struct bm_capture *capture, struct bm_error *err);
