/* A chunk is read and scanned, buffered until the watermark passes it, queued as ready, counted, and
 * retired. Reading and retiring happen in stream order. Each thread either reads the next chunk, which
 * only one does at a time, or counts a ready one. It prefers chunks that it read itself, because moving a
 * chunk between the caches of two cores can cost more than counting it.
 *
 * The scan alone determines how a sample resolves, so the result does not depend on thread scheduling. */
#include "aggregator/counting/pipeline.h"

#include "aggregator/counting/sample_counter.h"
#include "aggregator/counting/scanner.h"
#include "aggregator/perf/group_reads.h"
#include "common/huge_pages.h"
#include "common/parallel.h"
#include "common/util.h"

/* Above this many buffered bytes, chunks that can be reloaded release their memory. */
constexpr size_t RESIDENT_LIMIT = 8 * BM_MIB;
/* Reading is serial and keeps about this many threads busy; more would only cost memory. */
constexpr unsigned DEFAULT_THREADS_MAX = 8;
constexpr size_t BYTES_PER_THREAD = 2 * BM_MIB;
constexpr size_t CHUNK_OVERHEAD = 128;
/* A thread reads ahead until it has this many ready chunks. */
constexpr size_t READ_AHEAD_CHUNKS = 2;

struct chunk_job {
	struct chunk_job *next;	      /* in the stream */
	struct chunk_job *next_ready; /* of the same reader */
	struct count_worker *reader;
	struct bm_chunk chunk;
	struct bm_chunk_info info;
	uint64_t number;
	size_t buffered_size; /* its contribution to buffered_bytes */
	bool is_done;
};

struct count_worker {
	/* Protected by pipeline.lock. */
	alignas(64) struct chunk_job *ready, *last_ready;
	size_t ready_count;

	alignas(64) struct bm_counter *counter;
	BM_VEC(struct bm_chunk_memory) free_memory;
	struct bm_error err;
};

struct pipeline {
	struct bm_record_source *source;
	struct count_worker *workers;
	unsigned threads;
	struct bm_scanner scanner;

	/* Accessed only by the thread that is reading. */
	struct chunk_job *buffered, **buffered_end;
	size_t buffered_bytes;
	uint64_t job_count;
	struct bm_hash_map counter_totals; /* see group_reads.h */

	alignas(64) pthread_mutex_t lock;
	struct chunk_job *oldest, **end; /* jobs that are ready or counted, but not yet retired */
	struct chunk_job *free_jobs;
	unsigned running_count;
	bool is_reading, has_ended;
	int rc;
	uint64_t failed_job;
	struct bm_error *err;
	pthread_cond_t changed;
};

static void free_job_list(struct chunk_job *job)
{
	for (struct chunk_job *next; job; job = next) {
		next = job->next;
		bm_chunk_memory_free(&job->chunk.memory);
		free(job);
	}
}

/* Records rc and err unless an earlier job has failed. The caller must hold the lock. */
static void record_failure(struct pipeline *pipeline, uint64_t job_number, int rc, const struct bm_error *err)
{
	if (pipeline->rc && pipeline->failed_job <= job_number)
		return;
	pipeline->rc = rc;
	pipeline->failed_job = job_number;
	*pipeline->err = *err;
}

static void acquire_memory(struct count_worker *worker, struct bm_chunk *chunk)
{
	if (worker->free_memory.count)
		chunk->memory = worker->free_memory.items[--worker->free_memory.count];
}

/* Bounds free_memory, which would otherwise grow in a thread that counts more chunks than it reads. */
static void release_memory(struct count_worker *worker, struct bm_chunk *chunk)
{
	if (worker->free_memory.count * BM_CHUNK_SIZE >= RESIDENT_LIMIT ||
	    !bm_vec_push(&worker->free_memory, chunk->memory))
		bm_chunk_memory_free(&chunk->memory);
	chunk->memory = (struct bm_chunk_memory){};
	chunk->data = nullptr;
}

/* Reads and scans a chunk into job, and appends job to the buffered list. Returns BM_CHUNK_READY, 0 at end
 * of stream, or -errno. */
static int buffer_next_chunk(struct pipeline *pipeline, struct count_worker *worker, struct chunk_job *job)
{
	struct bm_chunk *chunk = &job->chunk;

	*job = (struct chunk_job){ .reader = worker,
				   .number = pipeline->job_count++,
				   .info.min_time = pipeline->scanner.watermark };
	*pipeline->buffered_end = job;
	pipeline->buffered_end = &job->next;
	acquire_memory(worker, chunk);

	int rc = pipeline->source->next(pipeline->source, chunk, &worker->err);

	if (rc <= 0)
		return rc;
	pipeline->scanner.is_sample_pass = pipeline->source->is_sample_pass;
	rc = bm_scanner_scan_chunk(&pipeline->scanner, chunk, &job->info, &worker->err);
	if (!rc && pipeline->scanner.events.has_counted_member)
		rc = bm_group_reads_make_deltas(&pipeline->scanner.events, &pipeline->counter_totals, chunk,
						&worker->err);
	if (!job->info.has_samples || (chunk->fd >= 0 && pipeline->buffered_bytes > RESIDENT_LIMIT))
		release_memory(worker, chunk);
	/* A source with a done() callback keeps the chunk's bytes in its own memory. */
	if (pipeline->source->done)
		job->buffered_size = chunk->size + CHUNK_OVERHEAD;
	else if (chunk->data) /* Not the buffer's capacity, which depends on the thread. */
		job->buffered_size = MAX(chunk->size, BM_CHUNK_SIZE) + CHUNK_OVERHEAD;
	pipeline->buffered_bytes += job->buffered_size;
	return rc ?: BM_CHUNK_READY;
}

/* Advances the watermark as far as the buffer limit or end of stream requires. Removes and returns the
 * list of jobs that it has passed. */
static struct chunk_job *dequeue_ready_jobs(struct pipeline *pipeline, bool is_at_end)
{
	uint64_t *watermark = &pipeline->scanner.watermark;
	struct chunk_job *first = pipeline->buffered, **link = &first;

	if (is_at_end || pipeline->scanner.is_sample_pass)
		*watermark = UINT64_MAX;
	for (; *link; link = &(*link)->next) {
		const struct bm_chunk_info *info = &(*link)->info;

		if (pipeline->buffered_bytes > pipeline->source->buffer_limit)
			*watermark = MAX(*watermark, info->max_time + 1);
		else if ((info->has_trace && *watermark != UINT64_MAX) ||
			 (info->has_samples && info->max_time >= *watermark))
			break;
		pipeline->buffered_bytes -= (*link)->buffered_size;
	}
	pipeline->buffered = *link;
	*link = nullptr;
	if (!pipeline->buffered)
		pipeline->buffered_end = &pipeline->buffered;
	return first;
}

/* The caller must hold the lock, which is released while reading. */
static void read_chunk(struct pipeline *pipeline, struct count_worker *worker)
{
	const struct chunk_job *earliest = pipeline->oldest ? pipeline->oldest : pipeline->buffered;
	uint64_t min_time = earliest ? earliest->info.min_time : pipeline->scanner.watermark;
	struct chunk_job *job = pipeline->free_jobs, *released = nullptr;

	if (job)
		pipeline->free_jobs = job->next;
	pipeline->is_reading = true;
	pthread_mutex_unlock(&pipeline->lock);
	if (!job)
		job = malloc(sizeof(*job));

	int status = job ? buffer_next_chunk(pipeline, worker, job) : bm_fail_memory(&worker->err),
	    rc = MIN(status, 0);

	if (!rc) {
		released = dequeue_ready_jobs(pipeline, !status);
		rc = bm_scanner_apply_changes(&pipeline->scanner, min_time, &worker->err);
	}
	pthread_mutex_lock(&pipeline->lock);
	if (rc)
		record_failure(pipeline, pipeline->job_count, rc, &worker->err);
	for (*pipeline->end = released; *pipeline->end; pipeline->end = &(*pipeline->end)->next) {
		struct count_worker *reader = (*pipeline->end)->reader;

		*(reader->ready ? &reader->last_ready->next_ready : &reader->ready) = *pipeline->end;
		reader->last_ready = *pipeline->end;
		reader->ready_count++;
	}
	pipeline->is_reading = false;
	pipeline->has_ended = status <= 0;
	pthread_cond_broadcast(&pipeline->changed);
}

static void retire_finished_jobs(struct pipeline *pipeline)
{
	for (struct chunk_job *job; (job = pipeline->oldest) && job->is_done;) {
		pipeline->oldest = job->next;
		if (pipeline->source->done && job->chunk.name)
			pipeline->source->done(pipeline->source, &job->chunk);
		job->next = pipeline->free_jobs;
		pipeline->free_jobs = job;
	}
	if (!pipeline->oldest)
		pipeline->end = &pipeline->oldest;
}

static int count_job(struct pipeline *pipeline, struct count_worker *worker, struct chunk_job *job)
{
	int rc = 0;

	if (!worker->counter && !(worker->counter = bm_counter_new(&pipeline->scanner, pipeline->threads)))
		return bm_fail_memory(&worker->err);
	if (!job->chunk.data) {
		acquire_memory(worker, &job->chunk);
		rc = bm_chunk_reload(&job->chunk, &worker->err);
	}
	return rc ?: bm_counter_count_chunk(worker->counter, &job->chunk, &job->info, &worker->err);
}

/* Counts the first ready chunk of reader. The caller must hold the lock, which is released while counting. */
static void count_ready_chunk(struct pipeline *pipeline, struct count_worker *worker,
			      struct count_worker *reader)
{
	struct chunk_job *job = reader->ready;
	bool should_count = job->info.has_samples && !pipeline->rc;

	reader->ready = job->next_ready;
	reader->ready_count--;
	pthread_mutex_unlock(&pipeline->lock);

	int rc = should_count ? count_job(pipeline, worker, job) : 0;

	if (job->chunk.memory.buffer.capacity || job->chunk.memory.starts.capacity)
		release_memory(worker, &job->chunk);
	pthread_mutex_lock(&pipeline->lock);
	if (rc)
		record_failure(pipeline, job->number, rc, &worker->err);
	job->is_done = true;
	retire_finished_jobs(pipeline);
}

/* Returns worker if it has a ready chunk, else the worker with the most, or NULL if there are none. */
static struct count_worker *select_ready_queue(const struct pipeline *pipeline, struct count_worker *worker)
{
	struct count_worker *most_loaded = worker;

	for (size_t i = 0; !worker->ready && i < pipeline->threads; i++)
		if (pipeline->workers[i].ready_count > most_loaded->ready_count)
			most_loaded = &pipeline->workers[i];
	return most_loaded->ready ? most_loaded : nullptr;
}

static bool should_read(const struct pipeline *pipeline, const struct count_worker *worker,
			const struct count_worker *selected)
{
	/* Reading may block until a ring has free space, so a single thread first counts every ready
	 * chunk. */
	size_t own_limit = pipeline->running_count == 1 ? 1 : READ_AHEAD_CHUNKS;

	if (pipeline->is_reading || pipeline->has_ended || pipeline->rc)
		return false;
	/* Also bound the queue of a slow or descheduled thread. */
	return !selected || selected->ready_count < (selected == worker ? own_limit : 4 * READ_AHEAD_CHUNKS);
}

static void run_worker(void *context, size_t index)
{
	struct pipeline *pipeline = context;
	struct count_worker *worker = &pipeline->workers[index], *selected;

	pthread_mutex_lock(&pipeline->lock);
	pipeline->running_count++;
	/* After a failure, ready chunks are still retired: another thread may be waiting for a ring's
	 * writer, which in turn waits for free space. */
	while ((selected = select_ready_queue(pipeline, worker)) || !(pipeline->has_ended || pipeline->rc)) {
		if (should_read(pipeline, worker, selected))
			read_chunk(pipeline, worker);
		else if (selected)
			count_ready_chunk(pipeline, worker, selected);
		else
			pthread_cond_wait(&pipeline->changed, &pipeline->lock);
	}
	pthread_cond_broadcast(&pipeline->changed);

	bool should_flush = worker->counter && !pipeline->rc;

	pthread_mutex_unlock(&pipeline->lock);

	int rc = should_flush ? bm_counter_flush(worker->counter, &worker->err) : 0;

	pthread_mutex_lock(&pipeline->lock);
	if (rc)
		record_failure(pipeline, UINT64_MAX, rc, &worker->err);
	else if (should_flush)
		bm_counter_add_totals(worker->counter, pipeline->scanner.profile);
	pthread_mutex_unlock(&pipeline->lock);
	bm_counter_free(worker->counter);
	bm_vec_each(memory, &worker->free_memory)
		bm_chunk_memory_free(memory);
	bm_vec_free(&worker->free_memory);
}

int bm_pipeline_run(struct bm_record_source *source, const char *name, const struct bm_read_options *options,
		    struct bm_profile *profile, struct bm_error *err)
{
	struct pipeline pipeline = {
		.source = source,
		.threads = options->threads ?: MIN(bm_get_thread_count(0), DEFAULT_THREADS_MAX),
		.buffered_end = &pipeline.buffered,
		.lock = PTHREAD_ADAPTIVE_MUTEX_INITIALIZER_NP,
		.changed = PTHREAD_COND_INITIALIZER,
		.end = &pipeline.oldest,
		.err = err,
	};

	bm_scanner_init(&pipeline.scanner, profile, &options->filter);
	pipeline.scanner.skips_contexts = options->skips_contexts;

	if (source->size)
		pipeline.threads = (unsigned)MIN(pipeline.threads, source->size / BYTES_PER_THREAD + 1);
	pipeline.workers = bm_pages_alloc(pipeline.threads * sizeof(*pipeline.workers));
	if (!pipeline.workers)
		return bm_fail_memory(err);
	bm_parallel_for(pipeline.threads, pipeline.threads, run_worker, &pipeline);
	int rc = pipeline.rc ?: bm_scanner_finish(&pipeline.scanner, name, options->logger, err);
	profile->stats.values[BM_STAT_LOST_RING] = source->lost_samples;
	bm_pages_free(pipeline.workers, pipeline.threads * sizeof(*pipeline.workers));
	free_job_list(pipeline.oldest);
	free_job_list(pipeline.buffered);
	free_job_list(pipeline.free_jobs);
	bm_hash_map_free(&pipeline.counter_totals);
	bm_scanner_free(&pipeline.scanner);
	return rc;
}
