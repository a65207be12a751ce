/* An LD_PRELOAD library that replaces a core PMU's branch counter with cpu-clock (one event per nanosecond).
 * It appends a line to $FAKE_PMU_LOG for each replaced perf_event_open() request. If $FAKE_PMU_STACKS is set,
 * self-test samples contain a call chain, which parses as a non-empty branch stack. */
#include <dlfcn.h>
#include <linux/perf_event.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>

static void replace_event(struct perf_event_attr *attr, int cpu)
{
	FILE *log_file = fopen(getenv("FAKE_PMU_LOG") ?: "", "ae");

	if (!log_file)
		abort();
	fprintf(log_file, "%u %d %d %llu %d %llu %llu\n", attr->type, cpu, (int)attr->freq,
		attr->sample_period, (int)attr->exclude_guest, attr->sig_data, attr->branch_sample_type);
	fclose(log_file);
	attr->type = PERF_TYPE_SOFTWARE;
	attr->config = PERF_COUNT_SW_CPU_CLOCK;
	attr->branch_sample_type = 0;
	attr->sample_type &= ~(__u64)PERF_SAMPLE_BRANCH_STACK;
	if (cpu < 0) /* PERF_SAMPLE_ADDR is 0 for cpu-clock, which parses as an empty branch stack. */
		attr->sample_type = getenv("FAKE_PMU_STACKS") ? PERF_SAMPLE_CALLCHAIN : PERF_SAMPLE_ADDR;
}

long syscall(long number, ...)
{
	long (*real_syscall)(long, ...) = dlsym(RTLD_NEXT, "syscall");
	long arguments[6];
	va_list argument_list;

	va_start(argument_list, number);
	for (int i = 0; i < 6; i++)
		arguments[i] = va_arg(argument_list, long);
	va_end(argument_list);

	struct perf_event_attr *attr = (struct perf_event_attr *)arguments[0];

	if (number == SYS_perf_event_open && attr->sample_type & PERF_SAMPLE_BRANCH_STACK)
		replace_event(attr, (int)arguments[2]);
	return real_syscall(number, arguments[0], arguments[1], arguments[2], arguments[3], arguments[4],
			    arguments[5]);
}
