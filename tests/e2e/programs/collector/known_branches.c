/* A program with known branch counts. It executes its arguments as a sequence of steps:
 * - ratio: calls add_one() and add_two() randomly, in the ratio 3:1.
 * - phases: calls only add_one(), then only add_two(), for 500 ms of CPU time each.
 * - threads: calls add_one() from each thread, or add_three() if it reads another's thread-local data.
 * - fork: runs the remaining steps in a child process while the parent waits.
 * - exec PATH: executes PATH with the remaining steps.
 * - jit: calls generated code.
 * - checksum: updates a table a fixed number of times, and prints its checksum.
 * - load PATH: loads a library, prints the address of its loop, runs the loop and unloads the library.
 * - copy SOURCE DESTINATION: overwrites the file DESTINATION in place.
 * - load-all PATH...: loads all libraries, then runs their loops in round-robin order. */
#include <dlfcn.h>
#include <fcntl.h>
#include <inttypes.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define NOINLINE __attribute__((noinline))

enum {
	BATCH_SIZE = 50000, /* iterations between clock_gettime() calls, each of which ends a walk */
	THREAD_COUNT = 3,
	LIBRARIES_MAX = 256,
	TABLE_SIZE = 4096,
};

typedef void workload_fn(void);

static _Thread_local volatile uint64_t counter;
static _Thread_local volatile pthread_t owner_thread;

static NOINLINE void add_one(void)
{
	counter += 1;
}

static NOINLINE void add_two(void)
{
	counter += 2;
}

static NOINLINE void add_three(void)
{
	counter += 3;
}

static void check_condition(int condition)
{
	if (!condition)
		exit(2);
}

static uint64_t advance_random_state(uint64_t state)
{
	return state * 6364136223846793005u + 1442695040888963407u;
}

static int64_t get_cpu_time_ms(void)
{
	struct timespec now;

	clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
	return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

static void repeat_workload(workload_fn *workload, int duration_ms)
{
	for (int64_t end_ms = get_cpu_time_ms() + duration_ms; get_cpu_time_ms() < end_ms;)
		workload();
}

static void run_ratio_batch(void)
{
	static uint64_t state;

	for (int i = 0; i < BATCH_SIZE; i++) {
		state = advance_random_state(state);
		if (state >> 62)
			add_one();
		else
			add_two();
	}
}

static void run_first_phase(void)
{
	for (int i = 0; i < BATCH_SIZE; i++)
		add_one();
}

static void run_second_phase(void)
{
	for (int i = 0; i < BATCH_SIZE; i++)
		add_two();
}

static void check_thread_local_owner(void)
{
	pthread_t self = pthread_self();

	owner_thread = self;
	for (int i = 0; i < BATCH_SIZE; i++) {
		if (owner_thread == self)
			add_one();
		else
			add_three();
	}
}

static void *run_thread(void *unused)
{
	repeat_workload(check_thread_local_owner, 300);
	return unused;
}

static void run_threads(void)
{
	pthread_t threads[THREAD_COUNT];

	for (int i = 0; i < THREAD_COUNT; i++)
		check_condition(!pthread_create(&threads[i], NULL, run_thread, NULL));
	for (int i = 0; i < THREAD_COUNT; i++)
		pthread_join(threads[i], NULL);
}

static void continue_in_child(void)
{
	int status;

	if (fork())
		exit(wait(&status) < 0 || status);
}

static workload_fn *generated_code;

static void call_generated_code(void)
{
	for (int i = 0; i < BATCH_SIZE; i++) {
		add_one();
		generated_code();
	}
}

static void run_generated_code(void)
{
	/* mov $8, %ecx; 1: dec %ecx; jnz 1b; ret */
	static const uint8_t code[] = { 0xb9, 8, 0, 0, 0, 0xff, 0xc9, 0x75, 0xfc, 0xc3 };
	void *page = mmap(NULL, sizeof(code), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	check_condition(page != MAP_FAILED);
	memcpy(page, code, sizeof(code));
	check_condition(!mprotect(page, sizeof(code), PROT_READ | PROT_EXEC));
	generated_code = (workload_fn *)page;
	repeat_workload(call_generated_code, 300);
}

/* If a walk wrote to the process's memory, the store would be applied twice and change the checksum. */
static void print_checksum(void)
{
	static uint64_t table[TABLE_SIZE];
	uint64_t state = 0;

	for (int i = 0; i < 1000 * BATCH_SIZE; i++) {
		state = advance_random_state(state);
		table[(state >> 32) % TABLE_SIZE] += state;
		add_one();
	}
	for (int i = 0; i < TABLE_SIZE; i++)
		state = advance_random_state(state ^ table[i]);
	printf("%" PRIx64 " %" PRIu64 "\n", state, counter);
}

static workload_fn *find_workload(void *library)
{
	check_condition(library != NULL);

	workload_fn *workload = (workload_fn *)dlsym(library, "run_library_loop");

	check_condition(workload != NULL);
	return workload;
}

static void run_library(const char *path)
{
	void *library = dlopen(path, RTLD_NOW);
	workload_fn *workload = find_workload(library);

	printf("%p\n", (void *)workload);
	repeat_workload(workload, 60);
	check_condition(!dlclose(library));
}

static void overwrite_file(const char *source_path, const char *destination_path)
{
	int source_fd = open(source_path, O_RDONLY);
	int destination_fd = open(destination_path, O_WRONLY | O_CREAT, 0700);

	check_condition(sendfile(destination_fd, source_fd, NULL, INT32_MAX) > 0);
	close(source_fd);
	close(destination_fd);
}

static void run_all_libraries(char **paths)
{
	workload_fn *workloads[LIBRARIES_MAX];
	int library_count = 0;

	for (; paths[library_count] && library_count < LIBRARIES_MAX; library_count++)
		workloads[library_count] = find_workload(dlopen(paths[library_count], RTLD_NOW));
	for (int i = 0; i < 2 * library_count; i++)
		repeat_workload(workloads[i % library_count], 10);
}

int main(int argc, char **argv)
{
	for (char **step = argv + (argc > 0); *step; step++) {
		if (!strcmp(*step, "ratio")) {
			repeat_workload(run_ratio_batch, 400);
		} else if (!strcmp(*step, "phases")) {
			repeat_workload(run_first_phase, 500);
			repeat_workload(run_second_phase, 500);
		} else if (!strcmp(*step, "threads")) {
			run_threads();
		} else if (!strcmp(*step, "fork")) {
			continue_in_child();
		} else if (!strcmp(*step, "exec") && step[1]) {
			execv(step[1], step + 1);
			return 2;
		} else if (!strcmp(*step, "jit")) {
			run_generated_code();
		} else if (!strcmp(*step, "checksum")) {
			print_checksum();
		} else if (!strcmp(*step, "load") && step[1]) {
			run_library(*++step);
		} else if (!strcmp(*step, "copy") && step[1] && step[2]) {
			overwrite_file(step[1], step[2]);
			step += 2;
		} else if (!strcmp(*step, "load-all")) {
			run_all_libraries(step + 1);
			break;
		} else {
			return 2;
		}
	}
	return 0;
}
