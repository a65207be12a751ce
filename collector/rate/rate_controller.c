#include "collector/rate/rate_controller.h"

#include "collector/rate/hardware_period.h"
#include "collector/rate/overhead_budget.h"
#include "common/profile/statistics.h"
#include "common/util.h"

/* The maximum relative deviation of a period from its nominal value. */
#define JITTER 0.03
#define CARRY_OVER_TIME_MAX (0.25 * (double)BM_SECOND)

constexpr int FREQUENCY_MAX = 5000;
constexpr int SLOWDOWN_MAX = 32;  /* in base periods, for the kernel's limits */
constexpr int STEP_SAMPLES = 8;	  /* the minimum sample count for a budget update */
constexpr int DEPTH_WINDOW = 256; /* the number of walks in mean_depth */
constexpr int SLOT_COUNT = 1024;  /* in the tables indexed by TID or PID */

struct bm_rate_controller {
	struct bm_rate_options options;
	uint64_t base_period, min_period, random_state;
	uint64_t record_period; /* base_period as stored in records; for hardware, in branches */
	struct bm_branch_rate branch_rate;

	struct bm_budget budget;
	bool has_started, has_emitted;
	uint64_t target_cost; /* since the process began */
	uint64_t collector_cost_at_step, target_cost_at_step;
	uint64_t previous_time;	     /* sampled before the last budget update */
	uint64_t time, sample_count; /* since the last budget update */

	double mean_depth;
	unsigned depth_count;
	/* Fractional weights by TID. A shared remainder could bias the counts of two alternating threads. */
	double remainders[SLOT_COUNT];
	struct carry_over {
		uint32_t pid;
		double weight;
	} carry_overs[SLOT_COUNT];
};

/* Readers map bm_sample_tag.end to a counter by its value. */
#define X(constant, group, name, description)                                                                \
	static_assert(BM_STAT_##constant - BM_STAT_END_FULL_DEPTH + 1 == BM_##constant, name);
BM_WALK_END_STATS(X)
#undef X
static_assert(BM_WALK_END_COUNT + 1 == BM_ENDS, "each walk end reason needs a counter");

/* IP samples end before raw.last_ip. */
struct tagged_sample {
	struct bm_sample_record sample;
	uint32_t tag_size;
	struct bm_walk_tag raw;
	uint64_t count;
	struct perf_branch_entry entries[BM_WALK_DEPTH];
	uint64_t call_chain_space[2 + PERF_MAX_STACK_DEPTH]; /* for insert_call_chain() */
};

/* Returns the shortest period that the frequency limits allow, in ns of CPU time. */
static double get_shortest_period(const struct bm_rate_options *options)
{
	uint64_t frequency = bm_min_nonzero(options->max_frequency, FREQUENCY_MAX);

	if (options->source == BM_SOURCE_HARDWARE)
		frequency = bm_min_nonzero(frequency, options->max_hardware_frequency);
	return (double)BM_SECOND / (double)frequency;
}

uint64_t bm_rate_get_base_period(const struct bm_rate_options *options)
{
	static const uint64_t default_costs[BM_SOURCE_COUNT] = {
		[BM_SOURCE_IP] = 20000,
		[BM_SOURCE_HARDWARE] = 10000,
		[BM_SOURCE_WALK] = 50000,
	};

	if (options->budget <= 0)
		return BM_SECOND / MAX(options->frequency, 1);

	double cost = (double)(options->nominal_cost ?: default_costs[options->source]);

	return (uint64_t)MAX(cost / options->budget, get_shortest_period(options) / (1 - JITTER) + 1);
}

static uint64_t read_process_cpu_time(void)
{
	return bm_read_clock(CLOCK_PROCESS_CPUTIME_ID);
}

/* Returns a pseudo-random number that is uniform in [0, 1). */
static double generate_uniform(struct bm_rate_controller *controller)
{
	return (double)(bm_hash_u64(++controller->random_state) >> 11) * 0x1p-53;
}

struct bm_rate_controller *bm_rate_controller_new(const struct bm_rate_options *options)
{
	struct bm_rate_controller *controller = calloc(1, sizeof(*controller));

	if (!controller)
		return nullptr;
	controller->options = *options;
	controller->options.read_cpu_time = options->read_cpu_time ?: read_process_cpu_time;
	controller->base_period = bm_rate_get_base_period(options);
	controller->record_period = options->source == BM_SOURCE_HARDWARE
					    ? bm_period_to_branch_count(controller->base_period)
					    : controller->base_period;
	controller->random_state = controller->options.read_cpu_time();
	controller->mean_depth = BM_WALK_DEPTH;
	/* Starting from 0 would round every short-lived thread down. */
	for (size_t i = 0; i < SLOT_COUNT; i++)
		controller->remainders[i] = generate_uniform(controller);
	return controller;
}

void bm_rate_controller_free(struct bm_rate_controller *controller)
{
	free(controller);
}

void bm_rate_add_cost(struct bm_rate_controller *controller, uint64_t nanoseconds)
{
	controller->target_cost += nanoseconds;
}

void bm_rate_get_stats(const struct bm_rate_controller *controller, uint64_t *cost, uint64_t *sampled_time)
{
	*cost = controller->options.read_cpu_time() + controller->target_cost;
	*sampled_time = controller->previous_time + controller->time;
}

static void update_budget(struct bm_rate_controller *controller)
{
	uint64_t collector_cost = controller->options.read_cpu_time();

	if (controller->has_started)
		bm_budget_add_cost(&controller->budget,
				   (double)(collector_cost - controller->collector_cost_at_step),
				   (double)(controller->target_cost - controller->target_cost_at_step),
				   (double)controller->time, controller->sample_count);
	else
		bm_budget_init(&controller->budget, controller->options.budget,
			       (double)controller->base_period,
			       (double)(collector_cost + controller->target_cost));
	controller->has_started = true;
	controller->collector_cost_at_step = collector_cost;
	controller->target_cost_at_step = controller->target_cost;
	controller->previous_time += controller->time;
	controller->time = controller->sample_count = 0;
}

void bm_rate_raise_min_period(struct bm_rate_controller *controller, uint64_t min_period)
{
	controller->min_period =
		MAX(controller->min_period, MIN(min_period, SLOWDOWN_MAX * controller->base_period));
}

uint64_t bm_rate_get_min_period(const struct bm_rate_controller *controller)
{
	return controller->min_period;
}

uint64_t bm_rate_update_period(struct bm_rate_controller *controller)
{
	double period = (double)controller->base_period,
	       required = (double)controller->min_period / (1 - JITTER);

	if (controller->options.budget > 0) {
		if (!controller->has_started || controller->sample_count >= STEP_SAMPLES)
			update_budget(controller);

		double budget_period = MAX(bm_budget_get_period(&controller->budget),
					   get_shortest_period(&controller->options));

		required = MAX(required, budget_period / bm_branch_rate_get_scale(&controller->branch_rate));
	}
	/* Jitter must not move a longer period into the jitter range of the base period: see get_weight(). */
	if (required > period * (1 + JITTER))
		period = MAX(required, period * (1 + JITTER) / (1 - JITTER) + 2);
	if (controller->options.source == BM_SOURCE_HARDWARE)
		return (uint64_t)period;
	return (uint64_t)(period * (1 + JITTER * (2 * generate_uniform(controller) - 1)));
}

/* Returns the weight of a sample taken at period, in records. Jitter around the base period averages out, so
 * it causes no drops or repeats. */
static double get_weight(const struct bm_rate_controller *controller, uint64_t period)
{
	double base_period = (double)controller->base_period, excess = (double)period - base_period;

	return MAX(excess, -excess) <= base_period * JITTER + 1 ? 1 : (double)period / base_period;
}

/* Untranslated code truncates walks. The weight that they miss is carried over to the next walks of the
 * process, which are likely to be in the same code; it at most doubles each. Returns the extra weight. */
static double apply_carry_over(struct bm_rate_controller *controller, uint32_t pid,
			       const struct bm_walk_path *path, double weight)
{
	struct carry_over *carry_over = &controller->carry_overs[pid % SLOT_COUNT];

	if (path->end == BM_END_UNTRANSLATED) {
		if (carry_over->pid != pid)
			*carry_over = (struct carry_over){ .pid = pid };
		if (path->count < controller->mean_depth)
			carry_over->weight += weight * (1 - path->count / controller->mean_depth);
		carry_over->weight =
			MIN(carry_over->weight, CARRY_OVER_TIME_MAX / (double)controller->base_period);
		return 0;
	}
	controller->depth_count = MIN(controller->depth_count + 1, DEPTH_WINDOW);
	controller->mean_depth += (path->count - controller->mean_depth) / controller->depth_count;

	double extra = carry_over->pid == pid && path->count ? MIN(carry_over->weight, weight) : 0;

	carry_over->weight -= extra;
	return extra;
}

static void build_record(const struct bm_rate_controller *controller, const struct bm_sample_record *sample,
			 const struct bm_walk_path *path, const struct bm_sample_chain *chain,
			 struct tagged_sample *record)
{
	bool lacks_mappings = (sample->header.misc & PERF_RECORD_MISC_CPUMODE_MASK) == BM_MISC_MAPPINGS_LOST;
	uint16_t misc = lacks_mappings ? BM_MISC_MAPPINGS_LOST : PERF_RECORD_MISC_USER;
	size_t size = offsetof(struct tagged_sample, raw.last_ip);

	record->sample = *sample;
	record->sample.period = controller->record_period;
	record->tag_size = sizeof(record->raw.tag);
	record->raw = (struct bm_walk_tag){ .tag.end = path ? (uint8_t)path->end : BM_END_NONE,
					    .last_ip = path ? path->last_ip : 0 };
	record->count = path ? MIN(path->count, BM_WALK_DEPTH) : 0;
	for (size_t i = 0; i < record->count; i++) {
		const struct bm_walk_branch *branch = &path->branches[record->count - 1 - i];

		record->entries[i] =
			(struct perf_branch_entry){ .from = branch->from,
						    .to = branch->to,
						    .predicted = 1,
						    .type = chain ? chain->branch_types[record->count - 1 - i]
								  : PERF_BR_UNKNOWN };
	}
	if (controller->options.source != BM_SOURCE_IP) {
		record->tag_size = sizeof(record->raw);
		size = offsetof(struct tagged_sample, entries) + record->count * sizeof(record->entries[0]);
	}
	record->sample.header = (struct perf_event_header){ PERF_RECORD_SAMPLE, misc, (uint16_t)size };
}

/* Adds weight, in records, to the remainder of thread tid. Removes and returns the integer part. */
static uint64_t compute_copy_count(struct bm_rate_controller *controller, uint32_t tid, double weight)
{
	double *remainder = &controller->remainders[tid % SLOT_COUNT];
	uint64_t copy_count = (uint64_t)(*remainder + weight);

	*remainder += weight - (double)copy_count;
	return copy_count;
}

/* Inserts chain as the PERF_SAMPLE_CALLCHAIN field of record, before the raw data. Returns its size. */
static size_t insert_call_chain(struct tagged_sample *record, const struct bm_sample_chain *chain)
{
	const uint64_t prefix[] = { chain->count ? chain->count + 1 : 0, PERF_CONTEXT_USER };
	size_t size = (1 + prefix[0]) * sizeof(uint64_t);
	uint8_t *field = (uint8_t *)record + sizeof(record->sample);

	memmove(field + size, field, record->sample.header.size - sizeof(record->sample));
	field = mempcpy(field, prefix, MIN(size, sizeof(prefix)));
	memcpy(field, chain->addresses, chain->count * sizeof(chain->addresses[0]));
	record->sample.header.size += size;
	return size;
}

static int write_copies(struct tagged_sample *record, const struct bm_sample_chain *chain,
			uint64_t copy_count, bm_record_fn *sink, void *context, struct bm_error *err)
{
	size_t flags_offset = offsetof(struct tagged_sample, raw.tag.flags) +
			      (chain ? insert_call_chain(record, chain) : 0);
	int rc = 0;

	for (; !rc && copy_count; copy_count--) {
		rc = sink(context, &record->sample.header, err);
		((uint8_t *)record)[flags_offset] = BM_TAG_REPEAT;
	}
	return rc;
}

int bm_rate_emit_sample(struct bm_rate_controller *controller, const struct bm_sample_record *sample,
			const struct bm_walk_path *path, const struct bm_sample_chain *chain,
			bm_record_fn *sink, void *context, struct bm_error *err)
{
	double weight = get_weight(controller, sample->period);
	struct tagged_sample record;

	controller->time += sample->period;
	controller->sample_count++;
	weight += path ? apply_carry_over(controller, sample->pid, path, weight) : 0;

	uint64_t copy_count = compute_copy_count(controller, sample->tid, weight);

	/* llvm-profgen misreads leading empty stacks as call chains. The walk's weight is carried over. */
	if (path && !path->count && path->end == BM_END_UNTRANSLATED && !controller->has_emitted)
		return 0;
	/* It would also ignore every call chain if the first one were empty. */
	if (path && chain && !chain->count && !controller->has_emitted)
		return 0;
	controller->has_emitted |= copy_count > 0;
	build_record(controller, sample, path, chain, &record);
	return write_copies(&record, chain, copy_count, sink, context, err);
}

static bool is_kernel_address(uint64_t address)
{
	return address >> 63;
}

int bm_rate_emit_hardware_sample(struct bm_rate_controller *controller, const struct bm_branch_sample *sample,
				 const struct bm_sample_chain *chain, uint64_t period, bm_record_fn *sink,
				 void *context, struct bm_error *err)
{
	uint32_t tid = sample->sample.tid;
	struct tagged_sample record;

	static_assert(sizeof(sample->entries) <= sizeof(record.entries),
		      "a hardware branch stack must fit in a record");
	bm_branch_rate_add_sample(&controller->branch_rate, tid, sample->sample.period, period);
	controller->time += (uint64_t)((double)period * bm_branch_rate_get_scale(&controller->branch_rate));
	controller->sample_count++;
	build_record(controller, &sample->sample, nullptr, nullptr, &record);
	/* The interrupt can skid into the kernel, and PMUs filter a branch by only one of its addresses. */
	if (is_kernel_address(record.sample.ip))
		record.sample.ip = 0;
	for (size_t i = 0; i < sample->count; i++)
		if (!is_kernel_address(sample->entries[i].from | sample->entries[i].to))
			record.entries[record.count++] = sample->entries[i];
	record.sample.header.size += record.count * sizeof(record.entries[0]);
	return write_copies(&record, chain,
			    compute_copy_count(controller, tid, get_weight(controller, period)), sink,
			    context, err);
}

void bm_rate_describe_event(const struct bm_rate_controller *controller, struct perf_event_attr *attr)
{
	if (controller->options.source != BM_SOURCE_HARDWARE)
		*attr = bm_attr_make_sampling(controller->options.source);
	attr->sample_period = controller->record_period;
	attr->sample_type |= PERF_SAMPLE_RAW;
	if (controller->options.source != BM_SOURCE_IP)
		bm_attr_enable_branches(attr);
	if (controller->options.has_call_stacks)
		bm_attr_enable_call_chains(attr);
	bm_attr_enable_sideband(attr);
}
