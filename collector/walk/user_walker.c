#include "collector/walk/user_walker.h"

#include "bpf/walk/interpreter.h"
#include "bpf/walk/machine/xsave.h"
#include "bpf/walk/stack_copy.h"
#include "collector/walk/code_loader.h"
#include "collector/walk/cpu_features.h"
#include "collector/walk/vvar.h"
#include "common/error.h"
#include "common/util.h"

#include <elf.h>
#include <stddef.h>
#include <stdlib.h>
#include <sys/ptrace.h>
#include <sys/uio.h>
#include <sys/user.h>

constexpr int FUEL = 40000;
constexpr size_t PAGE_BYTES = 4096;
constexpr size_t CACHED_PAGE_COUNT = 64;
constexpr int RETRIES_MAX = 2 * BM_WALK_DEPTH;

struct bm_walker {
	struct bm_walk walk; /* must be first: the host callbacks cast it to the walker */
	struct bm_code_loader loader;
	uint32_t pid, tid;
	struct bm_vvar vvar;
	struct bm_xsave xsave;

	/* A page cache, since a system call for each cache line would cost more than the rest of a walk. */
	uint64_t page_numbers[CACHED_PAGE_COUNT];
	uint8_t pages[CACHED_PAGE_COUNT][PAGE_BYTES];

	struct bm_decode_trie trie;
};

/* process_vm_readv() rejects device memory, under the process's mmap lock; that includes [vvar]. */
static bool read_page(struct bm_walker *walker, uint64_t address, uint8_t page[PAGE_BYTES])
{
	struct iovec local = { page, PAGE_BYTES }, remote = { (void *)(uintptr_t)address, PAGE_BYTES };

	return process_vm_readv((pid_t)walker->tid, &local, 1, &remote, 1, 0) == (ssize_t)PAGE_BYTES ||
	       bm_vvar_read(&walker->vvar, walker->tid,
			    address - bm_loader_find_vdso(&walker->loader, walker->pid), &local);
}

BM_INLINE int bm_host_read(struct bm_walk *walk, void *destination, __u32 size, __u64 address)
{
	struct bm_walker *walker = (struct bm_walker *)walk;

	for (size_t copied = 0, chunk_size; copied < size; copied += chunk_size, address += chunk_size) {
		uint64_t page_number = address / PAGE_BYTES,
			 slot = bm_hash_u64(page_number) % CACHED_PAGE_COUNT;

		if (walker->page_numbers[slot] != page_number &&
		    !read_page(walker, page_number * PAGE_BYTES, walker->pages[slot]))
			return -1;
		walker->page_numbers[slot] = page_number;
		chunk_size = MIN(size - copied, PAGE_BYTES - address % PAGE_BYTES);
		memcpy((char *)destination + copied, walker->pages[slot] + address % PAGE_BYTES, chunk_size);
	}
	return 0;
}

BM_INLINE int bm_host_read_stack(struct bm_stack_snapshot *snapshot, void *buffer, __u32 size, __u64 address)
{
	return bm_host_read((void *)((char *)snapshot - offsetof(struct bm_walk, stack.snapshot)), buffer,
			    size, address);
}

BM_INLINE const struct bm_decode_trie *bm_host_get_trie(const struct bm_walk *walk)
{
	return &((const struct bm_walker *)walk)->trie;
}

int bm_walker_new(struct bm_walker **out, struct bm_error *err)
{
	struct bm_walker *walker = calloc(1, sizeof(*walker));

	if (!walker)
		return bm_fail_memory(err);
	walker->loader.builder.trie = &walker->trie;
	walker->xsave.layout = bm_cpu_get_xsave_layout();
	walker->vvar = bm_vvar_locate();
	*out = walker;
	return 0;
}

void bm_walker_free(struct bm_walker *walker)
{
	if (walker)
		bm_loader_free(&walker->loader);
	free(walker);
}

void bm_walker_evict_process(struct bm_walker *walker, uint32_t pid)
{
	bm_loader_evict_process(&walker->loader, pid);
}

const struct bm_walk_stack *bm_walker_copy_stack(struct bm_walker *walker)
{
	bm_copy_stack(&walker->walk.stack.snapshot);
	return &walker->walk.stack;
}

uint64_t bm_walker_get_timestamp_counter(const struct bm_walker *walker)
{
	return walker->walk.timestamp_counter.bits;
}

/* Initializes walker->walk from regs and the XSAVE area of thread tid. Returns the code segment selector. */
static uint64_t load_registers(struct bm_walker *walker, uint32_t tid,
			       [[maybe_unused]] const struct user_regs_struct *regs)
{
	struct bm_walk *walk = &walker->walk;
	struct iovec area = { walker->xsave.bytes, BM_XSAVE_SIZE };

	bm_walk_reset(walk);
	if (!ptrace(PTRACE_GETREGSET, tid, NT_X86_XSTATE, &area)) {
		walker->xsave.size = (uint32_t)area.iov_len;
		bm_walk_load_xsave(walk, &walker->xsave);
	}
	walk->timestamp_counter = bm_make_known(bm_cpu_read_timestamp_counter());
#ifdef __x86_64__
	bm_walk_set_registers(walk, regs);
	walk->fs_base = regs->fs_base;
	return regs->cs;
#else
	return 0;
#endif
}

int bm_walker_walk_thread(struct bm_walker *walker, uint32_t pid, uint32_t tid,
			  const struct user_regs_struct *regs, struct bm_walk_path *path,
			  struct bm_error *err)
{
	struct bm_walk *walk = &walker->walk;
	uint64_t start = bm_read_clock(CLOCK_MONOTONIC), code_segment = load_registers(walker, tid, regs);
	uint64_t ip = walk->ip;
	int load_result = 1;

	memset(walker->page_numbers, 0xff, sizeof(walker->page_numbers));
	walker->pid = pid;
	walker->tid = tid;
	walk->fuel = FUEL;
	/* The thread is stopped, so the walk can resume after each missing instruction is translated. */
	for (int retry_count = 0; load_result > 0 && retry_count < RETRIES_MAX; retry_count++) {
		walk->end = 0;
		for (int is_running = bm_walk_start(walk, code_segment); is_running && walk->fuel > 0;)
			is_running = bm_walk_run(walk);
		if (walk->end != BM_END_UNTRANSLATED)
			break;
		load_result = bm_loader_load_code(&walker->loader, pid, walk->ip, err);
	}
	bm_walk_finish(walk);
	*path = walk->path;
	path->nanoseconds = (uint32_t)MIN(bm_read_clock(CLOCK_MONOTONIC) - start, UINT32_MAX);
	return load_result < 0 ? load_result : bm_loader_truncate_at_jit(&walker->loader, pid, ip, path, err);
}
