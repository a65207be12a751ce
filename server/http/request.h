/* request.h: an HTTP request and its response, as passed to a handler. */
#pragma once
#include "server/http/options.h"
#include "server/http/query.h"

constexpr int BM_HTTP_BAD_REQUEST = 400;
constexpr int BM_HTTP_NOT_FOUND = 404;
constexpr int BM_HTTP_UNPROCESSABLE = 422;
constexpr int BM_HTTP_UNAVAILABLE = 503;

#define BM_HTTP_TEXT "text/plain; charset=utf-8"
#define BM_HTTP_HTML "text/html; charset=utf-8"

struct bm_http_request {
	const struct bm_http_options *options;
	const char *path_suffix; /* The part of the path after the route's prefix. */
	struct bm_query query;
	bool is_authenticated; /* The request has the token, or none is required. */

	FILE *body; /* The dispatcher checks it for write errors. */
	const char *content_type;
	const char *security_policy; /* Content-Security-Policy; NULL for the default. */
	char disposition[160];	     /* Content-Disposition; may be empty. */
	struct bm_error warnings;    /* One line per warning. */
	unsigned error_status;	     /* HTTP status of a rejected request; 0 for an internal error. */
	struct bm_error err;
};

/* Writes the response to request. Returns 0, or -errno with the client's error message in request->err. */
typedef int bm_http_handler(struct bm_http_request *request);

/* Sets the HTTP status and the formatted error message of request. Evaluates to -EINVAL. */
#define bm_http_reject(request, status, ...)                                                                 \
	((request)->error_status = (status), bm_fail(&(request)->err, -EINVAL, __VA_ARGS__))

bm_http_handler bm_http_serve_profile, bm_http_serve_service_profile, bm_http_serve_binaries,
	bm_http_serve_index, bm_http_serve_stylesheet, bm_http_serve_health, bm_http_serve_metrics;

/* Opens an anonymous in-memory file that sendfile() can read. Returns NULL and sets errno on failure. */
FILE *bm_spool_open(void);
