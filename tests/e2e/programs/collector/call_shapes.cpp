// call_shapes ROUNDS SHAPE...: runs the named kinds of calls and frames in turn; forever if ROUNDS is 0.
// It first raises SIGUSR1, whose handler makes calls too.
#include <alloca.h>
#include <csetjmp>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <ucontext.h>

#ifdef __clang__
#define OPAQUE [[gnu::noinline]]
#else
#define OPAQUE [[gnu::noipa]]
#endif

static volatile unsigned sink;

static void keep_in_memory(const void *pointer)
{
	asm volatile("" : : "r"(pointer) : "memory");
}

OPAQUE static unsigned mix_leaf(unsigned value)
{
	return value * 2654435761u ^ value >> 13;
}

// Its early return needs no frame, so compilers move the prologue after it.
OPAQUE static unsigned recurse(unsigned depth, unsigned value)
{
	if (!depth)
		return value;
	sink = recurse(depth - 1, mix_leaf(value));
	return sink + value;
}

OPAQUE static unsigned finish_tail_calls(unsigned value)
{
	return recurse(2, value) + 1;
}

OPAQUE static unsigned call_in_tail(unsigned value)
{
	value = mix_leaf(value);
	[[clang::musttail]] return finish_tail_calls(value);
}

static unsigned (*volatile tail_target)(unsigned) = call_in_tail;

OPAQUE static unsigned dispatch_in_tail(unsigned value)
{
	switch (mix_leaf(value) % 6) {
	case 0:
		sink = 3;
		break;
	case 1:
		value += mix_leaf(value + 1);
		break;
	case 2:
		value ^= sink;
		break;
	case 3:
		value = recurse(1, value);
		break;
	case 4:
		sink = value / 7;
		break;
	default:
		value++;
	}
	[[clang::musttail]] return tail_target(value);
}

// Its frame is larger than the copied part of the stack.
OPAQUE static unsigned use_large_frame(unsigned value)
{
	char buffer[20000];

	keep_in_memory(buffer);
	return dispatch_in_tail(value) + 1;
}

// GCC realigns this frame through a second register.
OPAQUE static unsigned use_realigned_frame(unsigned value)
{
	alignas(64) char aligned[64];

	keep_in_memory(aligned);
	keep_in_memory(alloca(value % 512 + 1));
	return recurse(3, value) + 1;
}

OPAQUE static void run_calls(unsigned round)
{
	for (unsigned i = 0; i < 20; i++)
		sink = recurse(i % 7, i) + dispatch_in_tail(round + i) + use_large_frame(i);
}

OPAQUE static void run_realigned_calls(unsigned round)
{
	for (unsigned i = 0; i < 4; i++)
		sink = use_realigned_frame(round + i);
}

OPAQUE static void run_deep_calls(unsigned round)
{
	sink = recurse(150, round);
}

static int compare_values(const void *left, const void *right)
{
	return (int)(mix_leaf(*(const unsigned *)left) % 64) - (int)(mix_leaf(*(const unsigned *)right) % 64);
}

OPAQUE static void run_library_calls(unsigned round)
{
	unsigned values[] = { round, 1, 2, 3, 4, 5 };
	char *text = (char *)malloc(64);

	if (!text)
		abort();
	snprintf(text, 64, "round %u", round);
	keep_in_memory(text);
	qsort(values, strlen(text) % 2 + 5, sizeof(*values), compare_values);
	free(text);
}

struct cleanup_guard {
	~cleanup_guard()
	{
		sink = recurse(2, sink);
	}
};

OPAQUE static void throw_from_depth(unsigned depth)
{
	if (!depth)
		throw depth;
	throw_from_depth(depth - 1);
	sink = depth;
}

OPAQUE static void run_exception(unsigned)
{
	try {
		const cleanup_guard guard;

		throw_from_depth(1);
	} catch (unsigned value) {
		sink = recurse(3, value);
	}
}

static jmp_buf jump_buffer;

OPAQUE static void jump_from_depth(unsigned depth)
{
	if (!depth && sink != 1)
		longjmp(jump_buffer, 1);
	if (depth)
		jump_from_depth(depth - 1);
	sink = depth;
}

OPAQUE static void run_long_jump(unsigned round)
{
	if (!setjmp(jump_buffer))
		jump_from_depth(3);
	sink = recurse(3, round);
}

static ucontext_t contexts[2];

// Both coroutines switch at this call site, so only the stack pointer tells their returns apart.
OPAQUE static void switch_coroutine(unsigned index)
{
	swapcontext(&contexts[index], &contexts[!index]);
	sink = recurse(2, index);
}

static void run_second_coroutine()
{
	for (;;)
		switch_coroutine(1);
}

OPAQUE static void run_coroutine(unsigned round)
{
	static char stack[1 << 16];

	if (!round) {
		getcontext(&contexts[1]);
		contexts[1].uc_stack = { stack, 0, sizeof(stack) };
		makecontext(&contexts[1], run_second_coroutine, 0);
	}
	switch_coroutine(0);
}

static void handle_signal(int)
{
	keep_in_memory(alloca(dispatch_in_tail(7) % 8 + 1));
}

int main(int argc, char **argv)
{
	static const struct {
		const char *name;
		void (*run)(unsigned round);
	} shapes[] = { { "calls", run_calls },	       { "realigned", run_realigned_calls },
		       { "deep", run_deep_calls },     { "library", run_library_calls },
		       { "exception", run_exception }, { "longjmp", run_long_jump },
		       { "coroutine", run_coroutine } };
	unsigned long round_count = argc > 1 ? strtoul(argv[1], nullptr, 10) : 1;
	void (*selected[64])(unsigned);
	int selected_count = 0;

	for (int i = 2; i < argc && selected_count < 64; i++)
		for (const auto &shape : shapes)
			if (!strcmp(argv[i], shape.name))
				selected[selected_count++] = shape.run;
	signal(SIGUSR1, handle_signal);
	raise(SIGUSR1);
	for (unsigned round = 0; !round_count || round < round_count; round++)
		for (int i = 0; i < selected_count; i++)
			selected[i](round);
}
