/* Runs code with so few branches that every walk reaches its time limit, for 0.3 s of CPU time. */
#include <time.h>

int main(void)
{
	while (clock() < CLOCKS_PER_SEC * 3 / 10)
		for (int i = 0; i < 200; i++)
			__asm__ volatile(".rept 5000\n\tinc %%eax\n\t.endr" : : : "eax", "cc");
}
