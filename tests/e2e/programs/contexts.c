/* contexts.c: functions whose behavior depends on their caller. Raises SIGTRAP before and after its work.
 *
 * -DEDITED adds code to the callers, and -DINLINED inlines run_both() into main(). */
#include <signal.h>
#include <stdlib.h>

#define NOINLINE __attribute__((noinline))
#ifdef INLINED
#define RUN_BOTH static inline __attribute__((always_inline))
#else
#define RUN_BOTH NOINLINE
#endif

volatile unsigned total, factor = 3;

NOINLINE void add_value(unsigned value)
{
	for (unsigned i = 0; i < (value & 7); i++)
		total += i * factor;
}

NOINLINE void multiply_value(unsigned value)
{
	total = total * factor + value;
}

NOINLINE void apply_operation(int is_addition, unsigned value)
{
	if (is_addition)
		add_value(value);
	else
		multiply_value(value);
	total ^= 1;
}

NOINLINE void run_additions(unsigned count)
{
#ifdef EDITED
	if (factor > 100)
		abort();
#endif
	for (unsigned i = 0; i < count; i++)
		apply_operation(1, i);
}

NOINLINE void run_multiplications(unsigned count)
{
	for (unsigned i = 0; i < 3 * count; i++) {
#ifdef EDITED
		total -= factor >> 2;
#endif
		apply_operation(0, i);
	}
}

RUN_BOTH void run_both(unsigned count)
{
	run_additions(count);
	total += 17;
	run_multiplications(count);
	total += 19;
}

NOINLINE void recurse_down(unsigned depth)
{
	if (depth)
		recurse_down(depth - 1);
	add_value(depth);
	total++;
}

NOINLINE int compare_values(const void *left, const void *right)
{
	multiply_value(1);
	return *(const int *)left - *(const int *)right;
}

/* On x86-64 the indirect call has a prefix, without which its bytes are another call. */
NOINLINE void call_repeatedly(void (*function)(unsigned), unsigned count)
{
	register void (*callee)(unsigned) __asm__("r12") = function;

	for (unsigned i = 0; i < count; i++) {
		__asm__("" : "+r"(callee));
		callee(i);
	}
}

int main(void)
{
	int values[] = { 5, 2, 7, 1, 9, 3 };

	qsort(values, 2, sizeof(*values), compare_values);
	raise(SIGTRAP);
	for (unsigned i = 0; i < 6 * factor; i++) {
		run_both(factor + i % 5);
		recurse_down(i % 4);
		call_repeatedly(add_value, factor);
		qsort(values, 6, sizeof(*values), compare_values);
	}
	raise(SIGTRAP);
	return 0;
}
