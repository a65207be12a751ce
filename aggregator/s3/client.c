/* libcurl 7.88 signs the path and the query verbatim, and every added header. It adds neither
 * x-amz-content-sha256 nor a session token. So URLs are built in canonical form, with sorted parameters,
 * which later releases leave unchanged. */
#include "aggregator/s3/client.h"

#include "aggregator/s3/xml.h"
#include "common/dynamic_library.h"

#include <curl/curl.h>
#include <inttypes.h>
#include <openssl/evp.h>
#include <pthread.h>
#include <unistd.h>

#define REQUEST_FUNCTIONS(X)                                                                                 \
	X(curl_easy_setopt) X(curl_easy_perform) X(curl_easy_getinfo) X(curl_easy_strerror)
#define HEADER_FUNCTIONS(X) X(curl_slist_append) X(curl_slist_free_all) X(curl_easy_header)
#define SETUP_FUNCTIONS(X) X(curl_global_init) X(curl_easy_init) X(curl_easy_cleanup)
#define CURL_FUNCTIONS(X) SETUP_FUNCTIONS(X) HEADER_FUNCTIONS(X) REQUEST_FUNCTIONS(X)
#define CRYPTO_FUNCTIONS(X) X(EVP_Q_digest) X(EVP_EncodeBlock)

constexpr uint64_t BACKOFF_INITIAL = BM_SECOND / 10;
constexpr uint64_t BACKOFF_MAX = 60 * BM_SECOND;
/* Limits of the delay before each request of a throttled client. It doubles with each throttling response,
 * and decays with each success. */
constexpr uint64_t THROTTLE_DELAY_MIN = BM_SECOND / 40;
constexpr uint64_t THROTTLE_DELAY_MAX = 2 * BM_SECOND;
/* A read fails after it has been throttled for this multiple of the timeout. */
constexpr uint64_t THROTTLE_TIMEOUT_FACTOR = 10;
constexpr uint64_t DEADLINE_POLL_INTERVAL = BM_SECOND / 10;
constexpr unsigned ATTEMPTS_MAX = 6;
constexpr size_t LISTING_MAX = 16 * BM_MIB;
constexpr size_t ERROR_BODY_MAX = 64 << 10;
constexpr size_t MD5_SIZE = 16;
constexpr size_t SHA256_SIZE = 32;
constexpr long SPEED_MIN = 1024; /* in bytes per second; a slower transfer counts as stalled */

struct bm_s3_client {
	BM_LIBRARY(CURL_FUNCTIONS) curl;
	BM_LIBRARY(CRYPTO_FUNCTIONS) crypto;
	CURL *handle;
	const struct bm_bucket *bucket;
	const _Atomic uint64_t *deadline;
	uint64_t throttle_delay; /* in ns */
	bool is_throttled;	 /* The last response was 429 or 503. */
	bm_bytes body;
	size_t body_max;
	char curl_error[CURL_ERROR_SIZE];
};

struct s3_request {
	const char *operation; /* for messages */
	const char *path;      /* of the object; in a listing, only for messages */
	const char *query;     /* may be NULL */
	const char *method;    /* NULL for GET */
	const char *range;     /* the value of a Range header, or NULL */
	const void *data;      /* NULL unless the request has a body */
	size_t size;
	size_t response_max;
	bool has_exact_size, is_listing;
};

/* Evaluates to true on success. The parentheses suppress curl.h's macro with the function's name. */
#define SET_OPTION(client, option, value)                                                                    \
	(!((client)->curl.curl_easy_setopt)((client)->handle, CURLOPT_##option, value))

static size_t append_body(const char *data, size_t, size_t size, void *context)
{
	struct bm_s3_client *client = context;
	bool fits = size <= client->body_max - client->body.count;

	return fits && bm_vec_append(&client->body, data, size) ? size : 0;
}

static bool is_past_deadline(const struct bm_s3_client *client)
{
	return bm_read_clock(CLOCK_MONOTONIC) >= *client->deadline;
}

static int check_deadline(void *client, curl_off_t, curl_off_t, curl_off_t, curl_off_t)
{
	return is_past_deadline(client);
}

static bool configure_handle(struct bm_s3_client *client)
{
	const struct bm_bucket *bucket = client->bucket;
	long timeout = (long)MIN(bucket->timeout, INT_MAX / 1000);
	char scope[128];

	snprintf(scope, sizeof(scope), "aws:amz:%s:s3", bucket->region);
	return SET_OPTION(client, AWS_SIGV4, scope) && SET_OPTION(client, USERNAME, bucket->access_key) &&
	       SET_OPTION(client, PASSWORD, bucket->secret) &&
	       SET_OPTION(client, PROTOCOLS_STR, "http,https") && SET_OPTION(client, FOLLOWLOCATION, 0L) &&
	       SET_OPTION(client, NOSIGNAL, 1L) && SET_OPTION(client, USERAGENT, "branchmill") &&
	       SET_OPTION(client, CONNECTTIMEOUT, timeout) && SET_OPTION(client, LOW_SPEED_TIME, timeout) &&
	       SET_OPTION(client, LOW_SPEED_LIMIT, SPEED_MIN) && SET_OPTION(client, BUFFERSIZE, 256L << 10) &&
	       SET_OPTION(client, ERRORBUFFER, client->curl_error) &&
	       SET_OPTION(client, WRITEFUNCTION, append_body) && SET_OPTION(client, WRITEDATA, client) &&
	       SET_OPTION(client, XFERINFOFUNCTION, check_deadline) &&
	       SET_OPTION(client, XFERINFODATA, client) && SET_OPTION(client, NOPROGRESS, 0L) &&
	       (!bucket->ca_bundle ||
		(SET_OPTION(client, CAINFO, bucket->ca_bundle) && SET_OPTION(client, CAPATH, nullptr)));
}

int bm_s3_client_open(const struct bm_bucket *bucket, const _Atomic uint64_t *deadline,
		      struct bm_s3_client **out, struct bm_error *err)
{
	static pthread_mutex_t init_lock = PTHREAD_MUTEX_INITIALIZER;
	struct bm_s3_client *client = malloc(sizeof(*client));

	if (!client)
		return bm_fail_memory(err);
	*client = (struct bm_s3_client){ .bucket = bucket, .deadline = deadline };
	pthread_mutex_lock(&init_lock);

	int rc = bm_library_load("libcurl.so.4", CURL_FUNCTIONS, &client->curl, err);

	rc = rc ?: bm_library_load("libcrypto.so.3", CRYPTO_FUNCTIONS, &client->crypto, err);
	if (!rc && (client->curl.curl_global_init(CURL_GLOBAL_DEFAULT) ||
		    !(client->handle = client->curl.curl_easy_init()) || !configure_handle(client)))
		rc = bm_fail(err, -ELIBACC,
			     "cannot initialize libcurl; object storage needs release 7.88 or later");
	pthread_mutex_unlock(&init_lock);
	if (rc)
		bm_s3_client_close(client);
	else
		*out = client;
	return rc;
}

void bm_s3_client_close(struct bm_s3_client *client)
{
	if (!client)
		return;
	if (client->handle)
		client->curl.curl_easy_cleanup(client->handle);
	bm_vec_free(&client->body);
	free(client);
}

static bool add_header(struct bm_s3_client *client, struct curl_slist **headers, const char *name,
		       const char *value)
{
	char *line;

	if (asprintf(&line, "%s: %s", name, value) < 0)
		return false;

	struct curl_slist *extended = client->curl.curl_slist_append(*headers, line);

	free(line);
	*headers = extended ?: *headers;
	return extended;
}

static bool set_url(struct bm_s3_client *client, const struct s3_request *request)
{
	const struct bm_bucket *bucket = client->bucket;
	char prefix[BM_S3_ESCAPED_SIZE], path[BM_S3_ESCAPED_SIZE], *url;

	if (asprintf(&url, "%s%s%s%s%s", bucket->url,
		     bm_s3_escape(request->is_listing ? "" : bucket->prefix, true, prefix),
		     bm_s3_escape(request->is_listing ? "" : request->path, true, path),
		     request->query ? "?" : "", request->query ?: "") < 0)
		return false;

	bool is_set = SET_OPTION(client, URL, url);

	free(url);
	return is_set;
}

static bool compute_digest(const struct bm_s3_client *client, const struct s3_request *request,
			   const char *algorithm, unsigned char digest[EVP_MAX_MD_SIZE])
{
	return client->crypto.EVP_Q_digest(nullptr, algorithm, nullptr, request->data ? request->data : "",
					   request->size, digest, nullptr);
}

/* Some servers do not verify the signed SHA-256, so an upload also has a Content-MD5 header. */
static bool prepare_upload(struct bm_s3_client *client, const struct s3_request *request,
			   struct curl_slist **headers)
{
	unsigned char digest[EVP_MAX_MD_SIZE], base64[2 * MD5_SIZE];

	return compute_digest(client, request, "MD5", digest) &&
	       client->crypto.EVP_EncodeBlock(base64, digest, MD5_SIZE) &&
	       add_header(client, headers, "content-md5", (const char *)base64) &&
	       add_header(client, headers, "content-type", "application/octet-stream") &&
	       SET_OPTION(client, POSTFIELDSIZE_LARGE, (curl_off_t)request->size) &&
	       SET_OPTION(client, POSTFIELDS, request->data);
}

static bool prepare_request(struct bm_s3_client *client, const struct s3_request *request,
			    struct curl_slist **headers)
{
	const char *token = client->bucket->token;
	unsigned char digest[EVP_MAX_MD_SIZE];
	char hash[2 * SHA256_SIZE + 1];

	if (!compute_digest(client, request, "SHA256", digest))
		return false;
	for (size_t i = 0; i < SHA256_SIZE; i++)
		sprintf(hash + 2 * i, "%02x", digest[i]);
	client->body.count = 0;
	client->body_max = MAX(request->response_max, ERROR_BODY_MAX);
	*client->curl_error = 0;
	return set_url(client, request) && add_header(client, headers, "x-amz-content-sha256", hash) &&
	       (!token || add_header(client, headers, "x-amz-security-token", token)) &&
	       (!request->range || add_header(client, headers, "range", request->range)) &&
	       (request->data ? prepare_upload(client, request, headers) : SET_OPTION(client, HTTPGET, 1L)) &&
	       SET_OPTION(client, CUSTOMREQUEST, request->method) && SET_OPTION(client, HTTPHEADER, *headers);
}

struct s3_error_response {
	const struct bm_bucket *bucket;
	char code[64], message[512];
};

static int read_error_element(void *context, const char *path, const char *text, struct bm_error *)
{
	struct s3_error_response *response = context;
	const struct bm_bucket *bucket = response->bucket;

	/* A server may echo the request, including its credentials. */
	if (strstr(text, bucket->secret) || (bucket->token && strstr(text, bucket->token)))
		text = "(redacted, since it contains a credential)";
	if (!strcmp(path, "/Error/Code"))
		snprintf(response->code, sizeof(response->code), ", %s", text);
	else if (!strcmp(path, "/Error/Message"))
		snprintf(response->message, sizeof(response->message), ": %s", text);
	return 0;
}

static int fail_http_status(const struct bm_s3_client *client, long status, struct bm_error *err)
{
	struct s3_error_response response = { .bucket = client->bucket };

	/* A proxy's error body is rarely XML; the message then has only the status. */
	if (client->body.count <= ERROR_BODY_MAX)
		bm_xml_parse(&client->body, read_error_element, &response, err);

	bool is_transient = status >= 500 || status == 408 || status == 429 ||
			    !strcmp(response.code, ", RequestTimeout") ||
			    !strcmp(response.code, ", InternalError");

	return bm_fail(err, is_transient ? -EAGAIN : -EREMOTEIO, "HTTP %ld%s%s%s", status, response.code,
		       response.message,
		       status / 100 == 3 ? " (redirects are not followed; check the region and the endpoint)"
					 : "");
}

static int perform_request(struct bm_s3_client *client, const struct s3_request *request,
			   struct bm_error *err)
{
	CURLcode result = client->curl.curl_easy_perform(client->handle);
	const char *curl_error =
		*client->curl_error ? client->curl_error : client->curl.curl_easy_strerror(result);
	long status = 0;

	(client->curl.curl_easy_getinfo)(client->handle, CURLINFO_RESPONSE_CODE, &status);
	client->is_throttled = status == 429 || status == 503;
	/* The completion of a multipart upload can fail after status 200 has been sent. */
	if (status >= 300 || (request->data && client->body.count &&
			      memmem(client->body.items, client->body.count, "<Error>", strlen("<Error>"))))
		return fail_http_status(client, status, err);
	switch (result) {
	case CURLE_OK:
		if (request->has_exact_size && client->body.count != request->response_max)
			return bm_fail(err, -EAGAIN, "received %zu bytes, but the listed size is %zu",
				       client->body.count, request->response_max);
		return 0;
	case CURLE_ABORTED_BY_CALLBACK:
		return bm_fail(err, -ECANCELED, "no response before the deadline");
	case CURLE_WRITE_ERROR:
		return bm_fail(err, -EFBIG, "the response is larger than %zu bytes", client->body_max);
	case CURLE_URL_MALFORMAT:
	case CURLE_PEER_FAILED_VERIFICATION:
	case CURLE_SSL_CACERT_BADFILE:
		return bm_fail(err, -EREMOTEIO, "%s", curl_error);
	default:
		return bm_fail(err, -EAGAIN, "%s", curl_error);
	}
}

/* Returns a random duration from max_duration / 2 up to max_duration (> 1). */
static uint64_t add_jitter(uint64_t max_duration)
{
	return max_duration / 2 + bm_hash_u64(bm_read_clock(CLOCK_MONOTONIC)) % (max_duration / 2);
}

/* Sleeps for duration, in ns, or until the client's deadline. */
static void sleep_within_deadline(const struct bm_s3_client *client, uint64_t duration)
{
	uint64_t end = bm_read_clock(CLOCK_MONOTONIC) + duration;

	for (uint64_t now; !is_past_deadline(client) && (now = bm_read_clock(CLOCK_MONOTONIC)) < end;)
		usleep((useconds_t)(MIN(end - now, DEADLINE_POLL_INTERVAL) / 1000));
}

static void update_throttle_delay(struct bm_s3_client *client, int rc)
{
	uint64_t delay = client->throttle_delay;

	if (client->is_throttled)
		client->throttle_delay = MIN(MAX(2 * delay, THROTTLE_DELAY_MIN), THROTTLE_DELAY_MAX);
	else if (!rc)
		client->throttle_delay = delay < THROTTLE_DELAY_MIN ? 0 : delay - delay / 4;
}

static int send_request(struct bm_s3_client *client, const struct s3_request *request, struct bm_error *err)
{
	struct curl_slist *headers = nullptr;

	if (client->throttle_delay)
		sleep_within_deadline(client, add_jitter(client->throttle_delay));
	client->is_throttled = false;

	int rc = prepare_request(client, request, &headers)
			 ? perform_request(client, request, err)
			 : bm_fail(err, -ENOMEM, "out of memory, or OpenSSL does not provide MD5");

	client->curl.curl_slist_free_all(headers);
	update_throttle_delay(client, rc);
	if (rc)
		bm_error_set(err, BM_S3_SCHEME "%s/%s%s: cannot %s: %s", client->bucket->name,
			     client->bucket->prefix, request->path, request->operation, err->message);
	return rc;
}

uint64_t bm_s3_get_backoff(uint64_t failure_count)
{
	return add_jitter(MIN(BACKOFF_INITIAL << MIN(failure_count - 1, 16), BACKOFF_MAX));
}

static int send_with_retries(struct bm_s3_client *client, const struct s3_request *request,
			     const bm_bytes **body, struct bm_error *err)
{
	uint64_t start = bm_read_clock(CLOCK_MONOTONIC);
	int rc = send_request(client, request, err);

	for (unsigned failure_count = 0; rc == -EAGAIN && !is_past_deadline(client);) {
		uint64_t elapsed_seconds = (bm_read_clock(CLOCK_MONOTONIC) - start) / BM_SECOND;
		bool has_timed_out = elapsed_seconds / THROTTLE_TIMEOUT_FACTOR >= client->bucket->timeout;

		if (client->is_throttled ? has_timed_out : ++failure_count == ATTEMPTS_MAX)
			break;
		if (!client->is_throttled)
			sleep_within_deadline(client, bm_s3_get_backoff(failure_count));
		rc = send_request(client, request, err);
	}
	*body = &client->body;
	return rc;
}

int bm_s3_put_object(struct bm_s3_client *client, const char *path, const void *data, size_t size,
		     struct bm_error *err)
{
	struct s3_request request = { "upload", path, .method = "PUT", .data = data, .size = size };

	return send_request(client, &request, err);
}

int bm_s3_send_data(struct bm_s3_client *client, const char *method, const char *path, const char *query,
		    const void *data, size_t size, struct bm_s3_response *response, struct bm_error *err)
{
	struct s3_request request = { "upload", path, query, method, .data = data, .size = size };
	struct curl_header *header;
	int rc = send_with_retries(client, &request, &response->body, err);

	response->etag =
		rc || client->curl.curl_easy_header(client->handle, "etag", 0, CURLH_HEADER, -1, &header)
			? ""
			: header->value;
	return rc;
}

void bm_s3_abort_upload(struct bm_s3_client *client, const char *path, const char *query)
{
	struct bm_error ignored;

	send_request(client, &(struct s3_request){ "abort the upload", path, query, .method = "DELETE" },
		     &ignored);
}

int bm_s3_get_range(struct bm_s3_client *client, const char *path, uint64_t offset, size_t size,
		    const bm_bytes **body, struct bm_error *err)
{
	char range[64];
	struct s3_request request = { "download", path, .range = range, .response_max = size,
				      .has_exact_size = true };

	snprintf(range, sizeof(range), "bytes=%" PRIu64 "-%" PRIu64, offset, offset + size - 1);
	return send_with_retries(client, &request, body, err);
}

int bm_s3_get_object(struct bm_s3_client *client, const char *path, size_t size, const bm_bytes **body,
		     struct bm_error *err)
{
	struct s3_request request = { "download", path, .response_max = size, .has_exact_size = true };

	return send_with_retries(client, &request, body, err);
}

int bm_s3_list_objects(struct bm_s3_client *client, const char *path_prefix, const char *start_after,
		       const char *token, const bm_bytes **body, struct bm_error *err)
{
	char prefix[BM_S3_ESCAPED_SIZE], escaped[3][BM_S3_ESCAPED_SIZE], *query;
	bool has_start = *start_after && !*token;

	bm_s3_escape(client->bucket->prefix, false, prefix);
	if (asprintf(&query, "%s%s%sencoding-type=url&list-type=2&prefix=%s%s%s%s%s",
		     *token ? "continuation-token=" : "", bm_s3_escape(token, false, escaped[0]),
		     *token ? "&" : "", prefix, bm_s3_escape(path_prefix, false, escaped[1]),
		     has_start ? "&start-after=" : "", has_start ? prefix : "",
		     bm_s3_escape(has_start ? start_after : "", false, escaped[2])) < 0)
		return bm_fail_memory(err);

	struct s3_request request = { "list", path_prefix, query, .response_max = LISTING_MAX,
				      .is_listing = true };
	int rc = send_with_retries(client, &request, body, err);

	free(query);
	return rc;
}
