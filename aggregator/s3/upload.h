/* upload.h: uploads an object of any size, with retries. One of more than BM_S3_PART_SIZE bytes is sent as a
 * multipart upload. The object appears atomically, with its last part. */
#pragma once
#include "aggregator/s3/client.h"
#include "common/string_builder.h"

/* Initialize the first three fields, and zero the others. */
struct bm_s3_upload {
	struct bm_s3_client *client;
	const char *path; /* relative to the bucket's prefix */
	uint64_t size;

	unsigned part_count;
	struct bm_string_builder id_parameter; /* "uploadId=ID" while a multipart upload is incomplete */
	struct bm_string_builder parts;	       /* XML */
};

/* Sends the next size bytes of the object: BM_S3_PART_SIZE, except in the last call. Returns 0 or -errno. */
[[nodiscard]] int bm_s3_upload_write(struct bm_s3_upload *upload, const void *data, size_t size,
				     struct bm_error *err);
/* Asks the server to discard the parts of an incomplete upload, and frees the contents of upload. */
void bm_s3_upload_close(struct bm_s3_upload *upload);
