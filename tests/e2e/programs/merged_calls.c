/* merged_calls.c: a program in which LLVM merges two indirect calls into one instruction without a source
 * location. Without arguments, it raises SIGTRAP around the traced region for stepper.c; otherwise argv[1] is
 * the iteration count. With -DSELECT, LLVM also replaces the branch between the calls by a select. */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>

typedef unsigned key_handler(unsigned length, const unsigned char *key);

volatile unsigned long_key_count, short_key_count;
unsigned char keys[16][4] = { [5] = { 0x81, 2 } };

static unsigned hash_key(unsigned length, const unsigned char *key)
{
	return length * 31 + key[0];
}

key_handler *volatile handler = hash_key;

__attribute__((noinline)) static unsigned decode_key(const unsigned char *key, key_handler *handle)
{
	unsigned result;

	if (key[0] >= 0x80) {
#ifndef SELECT
		long_key_count += key[1];
#endif
		result = handle(key[0] & 0x7f, key + 2); /* the rare call */
	} else {
#ifndef SELECT
		short_key_count = key[2] * 3;
#endif
		result = handle(key[0], key + 1); /* the usual call */
	}
	return result + 1;
}

int main(int argc, char **argv)
{
	unsigned long iteration_count = argc < 2 ? 160 : strtoul(argv[1], NULL, 10);
	unsigned sum = 0;

	if (argc < 2)
		raise(SIGTRAP);
	for (unsigned long i = 0; i < iteration_count; i++)
		sum += decode_key(keys[i % 16], handler);
	if (argc < 2)
		raise(SIGTRAP);
	printf("%u\n", sum);
	return 0;
}
