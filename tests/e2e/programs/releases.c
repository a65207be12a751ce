/* releases.c: three releases of one program. Preprocessing with -DRELEASE=N yields the source of release N,
 * so this file has no #include.
 *
 * Usage: releases ORDER_COUNT [trace]
 * Prints a checksum of the orders. With a second argument, raises SIGTRAP before and after its main loop.
 *
 * Release 2 adds a check at the top of parse_order(), renames hash_key() and adds apply_discount().
 * Release 3 adds a parameter to update_stock(), a loop to process_order(), and convert_currency(), which is
 * only called through a pointer. */
unsigned long strtoul(const char *text, char **end, int base);
int printf(const char *format, ...);
int raise(int signal_number);

#ifndef RELEASE
#define RELEASE 3
#endif
#define NOINLINE __attribute__((noinline))
#define SIGTRAP 5
#if RELEASE >= 2
#define hash_key compute_digest
#endif

unsigned stock[256], prices[16], max_quantity = 1000, error_count;

/* Never runs, which the compiler cannot know. */
NOINLINE void report_error(const char *cause, unsigned value)
{
	error_count++;
	printf("%s: %u\n", cause, value);
}

static inline unsigned mix_bits(unsigned value)
{
	value ^= value >> 15;
	value *= 0x2c1b3c6d;
	return value ^ value >> 12;
}

static NOINLINE unsigned parse_order(unsigned text)
{
	unsigned quantity = 0;

#if RELEASE >= 2
	if (error_count > 7) {
		report_error("too many errors", error_count);
		report_error("last order", text);
		return 0;
	}
#endif
	for (; text; text >>= 5) {
		if (text & 16)
			quantity += prices[text & 15]++ & 7;
		else
			quantity += text & 15;
	}
	if (quantity > max_quantity) {
		report_error("quantity", quantity);
		report_error("limit", max_quantity);
		return 1;
	}
	return quantity;
}

static NOINLINE unsigned hash_key(unsigned key)
{
	unsigned hash = 0x811c9dc5;

	for (; key; key >>= 6)
		hash = (hash ^ (key & 63)) * 0x01000193;
	if (error_count) {
		report_error("key", key);
		report_error("hash", hash);
	}
	return mix_bits(hash);
}

#if RELEASE >= 3
static NOINLINE unsigned update_stock(unsigned hash, unsigned long quantity, unsigned reserve)
#else
static NOINLINE unsigned update_stock(unsigned hash, unsigned quantity)
#endif
{
	unsigned index = hash & 255;

#if RELEASE >= 3
	quantity += reserve;
#endif
	for (unsigned probe = 0; probe < (hash >> 29) && (stock[index] & 3); probe++)
		index = (index * 5 + 1) & 255;
	if (quantity > 2 * max_quantity) {
		report_error("stock index", index);
		report_error("stock level", stock[index]);
	}
	return stock[index] += quantity;
}

#if RELEASE >= 2
static NOINLINE unsigned apply_discount(unsigned total)
{
	for (unsigned code = total & 0xfff; code; code >>= 2)
		total -= prices[code & 15] % 7;
	return total;
}
#endif

#if RELEASE >= 3
static NOINLINE unsigned convert_currency(unsigned total)
{
	unsigned converted = 0;

	for (; total > 99; total /= 37)
		converted += total % 37 * 113;
	return converted;
}

unsigned (*currency_converter)(unsigned total) = convert_currency;
#endif

NOINLINE unsigned process_order(unsigned text)
{
	unsigned quantity = parse_order(text), hash = hash_key(text);

#if RELEASE >= 3
	unsigned total = update_stock(hash, quantity, text & 3);

	for (unsigned flags = hash & 0x3f3f; flags; flags &= flags - 1)
		total += stock[flags & 255];
	total = currency_converter(total);
#else
	unsigned total = update_stock(hash, quantity);
#endif
#if RELEASE >= 2
	total = apply_discount(total);
#endif
	if (error_count) {
		report_error("order", text);
		report_error("total", total);
	}
	return total + mix_bits(hash);
}

int main(int argc, char **argv)
{
	unsigned order_count = (unsigned)strtoul(argv[1], 0, 10), checksum = 0;

	if (argc > 2)
		raise(SIGTRAP);
	for (unsigned i = 0; i < order_count; i++)
		checksum += process_order(mix_bits(i + 1));
	if (argc > 2)
		raise(SIGTRAP);
	printf("release %d: %u\n", RELEASE, checksum);
	return 0;
}
