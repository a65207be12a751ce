// The program that test_optimize.py optimizes. It prints a checksum. With an argument, it raises SIGTRAP
// before and after the hot loop. Exceptions are thrown only afterwards, through the code that BOLT has moved.
// -DNEXT builds its next release. -DLABELS adds a function that jumps through a table of label differences.
#include <csignal>
#include <cstdio>

static volatile unsigned sink;

#ifdef NEXT
extern "C" __attribute__((noinline)) void print_banner(unsigned release)
{
	printf("release %u\n", release);
}
#endif

#ifdef LABELS
static __attribute__((noipa)) unsigned dispatch_label(unsigned state)
{
	static const int offsets[] = { 0, (int)((char *) && second - (char *) && first) };

	goto *((char *) && first + offsets[state % 2]);
first:
	asm volatile(".nops 32"); // BOLT removes these, which changes the offset of the second label.
	return state + sink;
second:
	return state * 3;
}
#endif

extern "C" __attribute__((noinline)) unsigned update_state(unsigned state, unsigned limit)
{
	if (state > limit)
		throw state;
	for (unsigned i = 0; i < 5; i++) {
		if ((state + i) % 16) {
			state = state * 5 + sink;
		} else {
			sink = i;
			state /= 3;
		}
	}
#ifdef LABELS
	state = dispatch_label(state);
#endif
	return state % 1000;
}

extern "C" __attribute__((noinline)) unsigned run_rounds(unsigned round_count, unsigned limit)
{
	unsigned state = 1;

	for (unsigned round = 0; round < round_count; round++) {
		try {
			state = update_state(state + round, limit);
		} catch (unsigned thrown) {
			state = thrown % 7;
		}
	}
	return state;
}

int main(int argc, char **)
{
#ifdef NEXT
	print_banner(sink + 2);
#endif
	if (argc > 1)
		raise(SIGTRAP);

	unsigned state = run_rounds(100, 5000);

	if (argc > 1)
		raise(SIGTRAP);
	printf("%u %u\n", state, run_rounds(10, 300));
}
