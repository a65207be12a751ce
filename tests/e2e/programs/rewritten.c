// Functions that BOLT rewrites in different ways. Link with a second object compiled with -DTWIN; -DNEXT
// gives the next release. If $TRAPS is set, it raises SIGTRAP before and after the traced region. If $RARE is
// set, it also runs code that is otherwise cold.
#include <signal.h>
#include <stdlib.h>

#define NOINLINE __attribute__((noinline))

unsigned call_twin(unsigned value), enter_first(unsigned value), enter_second(unsigned value);
extern volatile unsigned sink;

// Each object file defines a static function with this name.
static NOINLINE unsigned update_local(unsigned value)
{
#ifdef TWIN
	for (; value % 4; value++)
		sink = value;
#endif
	return value % 3 ? value + sink : (unsigned)strtoul("7", NULL, value % 2 + 8);
}

#ifdef TWIN

volatile unsigned sink;

unsigned call_twin(unsigned value)
{
	return update_local(value) + 1;
}

#else

#ifdef __x86_64__
#define INCREMENT "lea 1(%rdi), %edi; mov %edi, %eax\n"
#else
#define INCREMENT "add w0, w0, #1\n"
#endif
__asm__(".pushsection .text\n.p2align 4\n.globl enter_first, enter_second\n"
	".type enter_first, %function\n.type enter_second, %function\n"
	"enter_first: " INCREMENT "enter_second: " INCREMENT
	"ret\n.size enter_first, . - enter_first\n.popsection");

#define DEFINE_IDENTICAL(name)                                                                               \
	NOINLINE unsigned name(unsigned value)                                                               \
	{                                                                                                    \
		for (; value % 5; value++)                                                                   \
			sink = value;                                                                        \
		return value;                                                                                \
	}
DEFINE_IDENTICAL(round_up)
DEFINE_IDENTICAL(round_up_again)

NOINLINE unsigned run_rarely(unsigned value)
{
	for (; value % 7; value++)
		sink = sink + 3;
	return value;
}

NOINLINE unsigned run_step(unsigned value, int is_rare)
{
#ifdef NEXT
	if (value == 1000)
		sink = call_twin(sink);
#endif
	if (is_rare)
		for (unsigned i = 0; i < value % 3; i++)
			sink = run_rarely(value + i);
	if (value % 2)
		sink = round_up(value);
	if (value % 4)
		sink = update_local(value);
	return sink + round_up_again(value);
}

int main(void)
{
	int is_rare = getenv("RARE") != NULL;

	if (getenv("TRAPS"))
		raise(SIGTRAP);
	for (unsigned i = 0; i < 40; i++)
		sink = run_step(i, is_rare) + call_twin(i) + (i % 3 ? enter_first(i) : enter_second(i));
	if (getenv("TRAPS"))
		raise(SIGTRAP);
}

#endif
