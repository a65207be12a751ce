// A program with a hot and a cold landing pad. It prints a checksum.
#include <cstdio>
#include <stdexcept>
#include <string>

__attribute__((noinline)) void never(int i)
{
	if (i < 0)
		throw std::logic_error("negative");
}

__attribute__((noinline)) unsigned risky(unsigned x, int i)
{
	for (int k = 0; k < 2000; k++)
		x = x % 7 == 3 ? x / 2 + std::to_string(k).size() : x * 5 + 1;
	if (i % 3 == 0)
		throw std::runtime_error("third");
	return x;
}

int main(int argc, char **)
{
	unsigned sum = 0;

	for (int i = 0; i < 20000; i++) {
		try {
			never(i == 19999 ? 1 - argc : i);
		} catch (const std::logic_error &) {
			puts("cold handler");
		}
		try {
			sum += risky(sum, i);
		} catch (const std::runtime_error &error) {
			for (int k = 0; k < 3000; k++)
				sum = sum % 5 ? sum * 3 + error.what()[k % 5] : sum + 1;
		}
	}
	printf("%u\n", sum);
}
