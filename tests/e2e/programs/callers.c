/* callers.c: a callee whose branches depend on its caller, tail calls, recursion and a library call.
 * Link with a second object compiled with -DTWIN. It raises SIGTRAP around the traced region. */
#include <signal.h>
#include <unistd.h>

#define NOINLINE [[gnu::noinline]]

extern volatile unsigned sink;
unsigned run_twin(unsigned value);
unsigned choose(bool is_even, unsigned value);

#ifdef TWIN

#ifndef TWIN_NAME
#define TWIN_NAME helper
#endif

volatile unsigned sink;

NOINLINE static unsigned TWIN_NAME(unsigned value)
{
	for (unsigned i = 0; i < value % 4; i++)
		sink = i;
	return sink;
}

NOINLINE unsigned run_twin(unsigned value)
{
	return TWIN_NAME(value) + 1;
}

[[gnu::cold]] NOINLINE static void report(unsigned value)
{
	sink = value + 1;
}

unsigned choose(bool is_even, unsigned value)
{
	if (value % 32 == 31) {
		report(value);
		sink = value;
	}
	if (is_even) {
		sink = value;
		return sink * 2;
	}
	for (unsigned i = 0; i < value % 3; i++)
		sink += i;
	return sink;
}

#else

NOINLINE static unsigned helper(unsigned value)
{
	if (value % 8)
		sink = value;
	return sink;
}

NOINLINE unsigned call_even(unsigned value)
{
	return choose(true, value) + 1;
}

NOINLINE unsigned call_odd(unsigned value)
{
	return choose(false, value) + 2;
}

NOINLINE unsigned forward(unsigned value)
{
	sink = value;
	return run_twin(value + 1);
}

NOINLINE unsigned recurse(unsigned depth)
{
	if (depth)
		sink = recurse(depth - 1);
	return helper(depth) + 1;
}

NOINLINE unsigned never(unsigned value)
{
	return choose(value & 1, value) * 7;
}

NOINLINE unsigned run_round(unsigned round)
{
	unsigned sum = call_even(round) + call_odd(round) + forward(round) + recurse(round % 5);

	if (round % 16 == 0)
		sink = getppid();
	return sum + sink;
}

int main(void)
{
	unsigned sum = 0;

	sink = getppid();
	raise(SIGTRAP);
	for (unsigned round = 0; round < 100; round++)
		sum += run_round(round);
	raise(SIGTRAP);
	sink = sum;
	return 0;
}

#endif
