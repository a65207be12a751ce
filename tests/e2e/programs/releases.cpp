// A program in several releases, which macros select. Link it from two objects, the second compiled with
// -DTWIN. EDITED changes function bodies, RENAMED names, RETYPED signatures, and EXTENDED adds hot code.
// INLINED moves the main loop into main(), and THROWS adds exceptions.
#include <signal.h>
#include <stdlib.h>

#define NOINLINE __attribute__((noinline))

#ifdef INLINED
#define LOOP_ATTRIBUTE inline __attribute__((always_inline))
#else
#define LOOP_ATTRIBUTE NOINLINE
#endif

#ifdef RENAMED
#define classify_value categorize_number
#define run_bytecode interpret_program
#define count_bits get_population
#endif

#ifdef RETYPED
typedef unsigned long long word;
#define EXTRA_PARAMETER , const char * = nullptr
#else
typedef unsigned long word;
#define EXTRA_PARAMETER
#endif

extern volatile word sink;
word run_twin(word value);

// Both objects define it, with different code.
static NOINLINE word mix_value(word value)
{
#ifdef TWIN
	while (value % 7 > 1)
		sink = value += 3;
	return value;
#else
	if (value % 10 == 3)
		sink = value ^ 0x5151;
	else if (value & 64)
		sink = sink + 77;
	return value * 31;
#endif
}

#ifdef TWIN
word run_twin(word value)
{
	return mix_value(value) + 1;
}
#else
volatile word sink;
static word state = 1;

static word next_random()
{
	state = state * 6364136223846793005ul + 1442695040888963407ul;
	return state >> 33;
}

[[gnu::cold]] NOINLINE void log_event(word value)
{
	sink = value + 0x7001;
}

static word clamp_value(word value)
{
	if (value % 100 < 15) {
		sink = 0x2001;
		return 15;
	}
	if (value % 64 > 50)
		sink = sink ^ 0x2002;
	return value;
}

static word count_bits(word value)
{
	word count = 0;

	for (value &= 0x333; value; value &= value - 1)
		sink = ++count;
	return count;
}

NOINLINE word classify_value(word value EXTRA_PARAMETER)
{
#ifdef EDITED
	if (value == 0x7fff1234) {
		log_event(value);
		if (sink)
			log_event(sink);
	}
#endif
	if (value % 50 == 0) {
		log_event(value);
		sink = sink * 0x3003;
	}
	switch (value >> 8 & 7) {
	case 0:
		sink = value + 0x101;
		break;
	case 1:
	case 6:
	case 7:
		sink = sink * 0x10203;
		[[fallthrough]];
	case 2:
		sink = sink ^ 0x303;
		break;
	case 3:
		return count_bits(value) + 4;
	case 4:
		sink = sink / (value | 5);
		break;
	case 5:
		return clamp_value(value) * 5;
	}
#ifdef EXTENDED
	if (value % 11 < 9)
		for (word i = 0; i < value % 4; i++)
			sink = sink - 0x4e57;
#endif
	return value + 9;
}

NOINLINE word run_bytecode(word value EXTRA_PARAMETER)
{
	static const void *const handlers[] = { &&add, &&shift, &&test, &&stop };
	static const volatile unsigned char code[] = { 0, 2, 0, 0, 1, 2, 0, 3 };
	const volatile unsigned char *pc = code;

	goto *handlers[*pc++];
add:
	sink = value += 0x501;
#ifdef EDITED
	sink = sink + 2;
#endif
	goto *handlers[*pc++];
shift:
	sink = value >>= 3;
	goto *handlers[*pc++];
test:
	if (value % 5 == 0)
		sink = *pc++;
	goto *handlers[*pc++];
stop:
	return value;
}

NOINLINE word add_offset(word value)
{
	return clamp_value(value) + 0x601;
}

NOINLINE word scale_value(word value)
{
	return count_bits(value) * 0x602;
}

word (*volatile callbacks[])(word) = { add_offset, scale_value, add_offset, add_offset };

#ifdef THROWS
NOINLINE void check_round(word round)
{
	if (round % 128 == 0)
		throw 1;
}
#endif

#ifdef EXTENDED
NOINLINE word added_function(word value)
{
	for (word i = 0; i < value % 3; i++)
		sink = sink | 0x4e58;
	return value;
}
#endif

NOINLINE word run_round(word round)
{
	word value = next_random(), sum = classify_value(value);

	if (value % 3 == 0)
		sum += run_bytecode(value);
#ifdef EDITED
	if (sum == 0x7fff4321)
		return 0;
#endif
#ifdef THROWS
	try {
		check_round(round);
	} catch (int) {
#ifdef EDITED
		sink = sum;
#endif
		log_event(round);
	}
#endif
#ifdef EXTENDED
	sum += added_function(sum);
#endif
	sum += callbacks[value >> 4 & 3](value);
	return sum + (round & 3 ? mix_value(next_random()) : run_twin(value));
}

// Runs between the two traps, so a trace has neither its call nor its return.
static LOOP_ATTRIBUTE void run_loop(bool has_traps)
{
	if (has_traps)
		raise(SIGTRAP);
	for (word round = 1; round <= 250; round++) {
		if (round % 9 == 0)
			sink = sink + 0x801;
		sink = run_round(round);
	}
	if (has_traps)
		raise(SIGTRAP);
}

int main()
{
	// Initializes the unwinder before the trace starts.
	sink = run_round(0);
	run_loop(getenv("TRAPS"));
	return 0;
}
#endif
