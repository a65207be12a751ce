#include "aggregator/s3/upload.h"

#include "aggregator/s3/xml.h"

#include <inttypes.h>
#include <stdio.h>

constexpr uint64_t PARTS_MAX = 10000; /* S3's limit */

static int read_upload_id(void *context, const char *path, const char *text, struct bm_error *err)
{
	struct bm_s3_upload *upload = context;
	char escaped[BM_S3_ESCAPED_SIZE];

	if (strcmp(path, "/InitiateMultipartUploadResult/UploadId") != 0 || upload->id_parameter.text)
		return 0;
	return bm_string_append(&upload->id_parameter, "uploadId=%s", bm_s3_escape(text, false, escaped))
		       ? 0
		       : bm_fail_memory(err);
}

static int start_upload(struct bm_s3_upload *upload, struct bm_error *err)
{
	struct bm_s3_response response;

	if (upload->size > PARTS_MAX * BM_S3_PART_SIZE)
		return bm_fail(err, -EFBIG,
			       "%s: cannot upload %" PRIu64 " bytes; the limit is %" PRIu64 " MiB",
			       upload->path, upload->size, PARTS_MAX * BM_S3_PART_SIZE / BM_MIB);

	int rc = bm_s3_send_data(upload->client, "POST", upload->path, "uploads=", "", 0, &response, err);

	if (rc)
		return rc;
	rc = bm_xml_parse(response.body, read_upload_id, upload, err);
	if (!rc && !upload->id_parameter.text)
		rc = bm_fail(err, -EBADMSG, "the response has no UploadId");
	return rc ? bm_fail(err, rc, "%s: cannot upload: %s", upload->path, err->message) : 0;
}

static int send_part(struct bm_s3_upload *upload, const void *data, size_t size, struct bm_error *err)
{
	struct bm_s3_response response;
	char *query;

	if (asprintf(&query, "partNumber=%u&%s", ++upload->part_count, upload->id_parameter.text) < 0)
		return bm_fail_memory(err);

	int rc = bm_s3_send_data(upload->client, "PUT", upload->path, query, data, size, &response, err);

	free(query);
	if (rc)
		return rc;
	if (!*response.etag || strpbrk(response.etag, "<>&"))
		return bm_fail(err, -EBADMSG, "%s: cannot upload: the response to part %u has no valid ETag",
			       upload->path, upload->part_count);
	return bm_string_append(&upload->parts, "<Part><PartNumber>%u</PartNumber><ETag>%s</ETag></Part>",
				upload->part_count, response.etag)
		       ? 0
		       : bm_fail_memory(err);
}

static int complete_upload(struct bm_s3_upload *upload, struct bm_error *err)
{
	struct bm_string_builder xml = {};

	if (!bm_string_append(&xml, "<CompleteMultipartUpload>%s</CompleteMultipartUpload>",
			      upload->parts.text))
		return bm_fail_memory(err);

	int rc = bm_s3_send_data(upload->client, "POST", upload->path, upload->id_parameter.text, xml.text,
				 xml.length, &(struct bm_s3_response){}, err);

	bm_string_free(&xml);
	if (!rc)
		bm_string_free(&upload->id_parameter);
	return rc;
}

int bm_s3_upload_write(struct bm_s3_upload *upload, const void *data, size_t size, struct bm_error *err)
{
	if (upload->size <= BM_S3_PART_SIZE)
		return bm_s3_send_data(upload->client, "PUT", upload->path, nullptr, data, size,
				       &(struct bm_s3_response){}, err);

	int rc = upload->part_count ? 0 : start_upload(upload, err);

	rc = rc ?: send_part(upload, data, size, err);
	return rc || upload->part_count * BM_S3_PART_SIZE < upload->size ? rc : complete_upload(upload, err);
}

void bm_s3_upload_close(struct bm_s3_upload *upload)
{
	if (upload->id_parameter.text)
		bm_s3_abort_upload(upload->client, upload->path, upload->id_parameter.text);
	bm_string_free(&upload->id_parameter);
	bm_string_free(&upload->parts);
}
