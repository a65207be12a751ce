/* client.h: sends signed requests to one bucket over a persistent connection. A client belongs to one thread
 * at a time.
 *
 * Requests return 0 or -errno; -EAGAIN is a transient failure. Error messages name the object and contain no
 * credentials. After the server throttles a client, it delays each request, and reduces the delay
 * gradually. */
#pragma once
#include "aggregator/s3/config.h"
#include "common/vec.h"

#include <stdatomic.h>

/* Large objects are transferred in parts of this size, each of which is retried separately. */
constexpr size_t BM_S3_PART_SIZE = 16 * BM_MIB;

struct bm_s3_client;

/* Both fields belong to the client, and are valid until its next request. */
struct bm_s3_response {
	const bm_bytes *body;
	const char *etag; /* empty if the response has none */
};

/* Creates a client, which the caller closes. bucket and deadline must outlive it. *deadline is UINT64_MAX
 * until any thread sets it to a CLOCK_MONOTONIC time in ns; requests then fail with -ECANCELED within a
 * second of that time. Returns 0, or -errno with *out unchanged. */
[[nodiscard]] int bm_s3_client_open(const struct bm_bucket *bucket, const _Atomic uint64_t *deadline,
				    struct bm_s3_client **out, struct bm_error *err);
/* Closes the connection and frees client. Accepts NULL. */
void bm_s3_client_close(struct bm_s3_client *client);

/* Uploads data to path, relative to the bucket's prefix, without retries. The server verifies the digest of
 * data. */
[[nodiscard]] int bm_s3_put_object(struct bm_s3_client *client, const char *path, const void *data,
				   size_t size, struct bm_error *err);

/* Sends data to path with method and retries, and fills response. query is NULL, or has sorted and escaped
 * parameters. */
[[nodiscard]] int bm_s3_send_data(struct bm_s3_client *client, const char *method, const char *path,
				  const char *query, const void *data, size_t size,
				  struct bm_s3_response *response, struct bm_error *err);
/* Makes one attempt to delete the multipart upload of path that query names. */
void bm_s3_abort_upload(struct bm_s3_client *client, const char *path, const char *query);

/* Downloads size (> 0) bytes from offset of the object at path, with retries. *body is valid until the next
 * request of client. */
[[nodiscard]] int bm_s3_get_range(struct bm_s3_client *client, const char *path, uint64_t offset, size_t size,
				  const bm_bytes **body, struct bm_error *err);
/* Downloads the object at path, which must have size bytes, with retries. *body belongs to client, and is
 * valid until its next request. */
[[nodiscard]] int bm_s3_get_object(struct bm_s3_client *client, const char *path, size_t size,
				   const bm_bytes **body, struct bm_error *err);
/* Requests, with retries, one page of the keys whose paths start with path_prefix: the page for token or, if
 * token is empty, the page after the path start_after. *body is XML with URL-encoded keys, valid until the
 * next request of client. */
[[nodiscard]] int bm_s3_list_objects(struct bm_s3_client *client, const char *path_prefix,
				     const char *start_after, const char *token, const bm_bytes **body,
				     struct bm_error *err);

/* Returns the retry delay in ns after failure_count (> 0) consecutive failures. It has random jitter, so that
 * hosts do not all retry at once. */
uint64_t bm_s3_get_backoff(uint64_t failure_count);
